method: pact
