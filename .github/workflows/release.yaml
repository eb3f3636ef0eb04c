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
          version=${GITHUB_REF_NAME#v}
          expect() {
            grep --quiet --line-regexp --fixed-strings "$2" "$1" || { echo "$1 should have the line: $2" >&2; exit 1; }
          }
          expect helm/sayso/Chart.yaml "version: $version"
          expect helm/sayso/Chart.yaml "appVersion: $version"
          expect helm/sayso/examples/cpu-trial.yaml "  tag: $version-cpu"
          expect pyproject.toml "version = \"$version\""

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
