# kubectl apply -k docker/kubernetes. The namespace and the Secret come first: see docs/reference/containers.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: quantmill
resources: [worker.yaml]
configMapGenerator:
  - {name: quantmill-job-template, files: [job-template.json]}
images:
  - {name: quantmill, newName: quantmill}  # Set newName to your registry's copy.
