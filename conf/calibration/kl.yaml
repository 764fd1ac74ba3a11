method: kl
