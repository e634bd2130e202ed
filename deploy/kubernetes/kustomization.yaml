apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - dispatcher.yaml
  - channel-memories.yaml
  - checkpoint-servers.yaml
  - executors.yaml
images:
  # Give the name under which you have pushed the Containerfile's image.
  - name: cmde
    newName: cmde
