# docs/how-to/operations.md says how to create the Secret named evalfleet, which these manifests read.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: evalfleet

resources:
  - postgres.yaml
  - redis.yaml
  - registry.yaml
  - orchestrator.yaml
  - worker.yaml
  - autoscaling.yaml
  - nightly.yaml

# Replace these with the images that you built and pushed.
images:
  - {name: evalfleet, newName: images.example.com/evalfleet, newTag: 0.1.0}
  - {name: evalfleet-agent, newName: images.example.com/evalfleet-agent, newTag: 0.1.0}

configMapGenerator:
  - name: evalfleet
    literals:
      - EVALFLEET_REGISTRY_URL=http://registry:8750
      - EVALFLEET_LOG_FORMAT=json
