# Publishes the two images and the chart when a tag such as v0.1.0 is pushed. CONTRIBUTING.md says what to set up.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.REGISTRY }}

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Check the tag and the registry
        run: |
          : "${REGISTRY:?Set the repository variable REGISTRY to HOST/PATH.}"
          for field in version appVersion; do
            if ! grep --quiet --line-regexp --fixed-strings "$field: ${GITHUB_REF_NAME#v}" helm/sayso/Chart.yaml; then
              echo "The tag $GITHUB_REF_NAME is not the $field in helm/sayso/Chart.yaml." >&2
              exit 1
            fi
          done

  image:
    needs: check
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        include:
          - {base: vllm/vllm-openai, suffix: ""}
          - {base: vllm/vllm-openai-cpu, suffix: -cpu}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for CUDA's libraries
        run: sudo rm -rf /opt/ghc /opt/hostedtoolcache /usr/local/lib/android /usr/share/dotnet
      - name: Build and push the image
        env:
          BASE: ${{ matrix.base }}
          SUFFIX: ${{ matrix.suffix }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          image=$REGISTRY/sayso:${GITHUB_REF_NAME#v}$SUFFIX
          docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker build --file cluster/Dockerfile --build-arg "BASE=$BASE" --tag "$image" .
          docker push "$image"

  # The chart comes last, so that it never names an image that is missing.
  chart:
    needs: image
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Package the chart, with the published image as its default
        run: |
          sed --in-place "s|^  repository: \"\"|  repository: $REGISTRY/sayso|" helm/sayso/values.yaml
          helm package helm/sayso
      - name: Push the chart
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          helm registry login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          helm push "sayso-${GITHUB_REF_NAME#v}.tgz" "oci://$REGISTRY/charts"
