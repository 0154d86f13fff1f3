# Publishes the packages of a tag such as v0.1.0.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  CARGO_INCREMENTAL: 0

jobs:
  linux:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # The program needs the C library that it was built with, or a newer one.
    container: debian:12
    timeout-minutes: 60
    steps:
      - run: apt-get update -qq && apt-get install --no-remove -qq --no-install-recommends ca-certificates curl git make
      - uses: actions/checkout@v4
      - name: Check the tag against the version
        run: test "$GITHUB_REF_NAME" = "v$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)"
      - name: Install Rust
        run: |
          rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs | sh -s -- -y --profile minimal --default-toolchain "$rust"
      - run: make package
      - name: Install the package
        run: apt-get install --no-remove -qq ./target/package/*.deb && dormouse --version
      - uses: actions/upload-artifact@v4
        with:
          name: linux-${{ runner.arch }}
          path: target/package/dormouse*

  mac-client:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Build for both kinds of Mac
        run: |
          rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$rust" --profile minimal --target aarch64-apple-darwin,x86_64-apple-darwin
          cargo "+$rust" build --release --locked -p dormouse --no-default-features \
            --target aarch64-apple-darwin --target x86_64-apple-darwin
          lipo -create -output dormouse target/*-apple-darwin/release/dormouse
          ./dormouse --version
          tar -czf "dormouse-client-${GITHUB_REF_NAME#v}-macos.tar.gz" dormouse LICENSE
      - uses: actions/upload-artifact@v4
        with:
          name: mac-client
          path: dormouse-client-*.tar.gz

  publish:
    needs: [linux, mac-client]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum dormouse* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes dormouse* SHA256SUMS
