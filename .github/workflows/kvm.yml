# What needs a KVM that works, or Ubuntu's own restrictions.
name: KVM

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  CARGO_INCREMENTAL: 0

jobs:
  kvm:
    name: ${{ matrix.job }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        job: [firecracker, jailer, qemu, everything, bench, first-day]
    steps:
      - uses: actions/checkout@v4

      - name: Let this user have KVM, and install Rust
        run: |
          sudo setfacl -m "u:$USER:rw" /dev/kvm
          rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$rust" --profile default
          rustup default "$rust"

      # Each test runs the program from a path of its own, which no AppArmor profile names.
      - name: Lift the restriction on user namespaces, and install Firecracker
        if: matrix.job != 'first-day'
        env:
          RELEASE: v1.15.1
          SHA256: d4a32ab2322d887ca1bc4a4e7afa9cc35393e6362dfc2b3becb389d362e4275a
        working-directory: ${{ runner.temp }}
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          name="$RELEASE-x86_64"
          curl -fsSLO "https://github.com/firecracker-microvm/firecracker/releases/download/$RELEASE/firecracker-$name.tgz"
          echo "$SHA256  firecracker-$name.tgz" | sha256sum --check
          tar -xzf "firecracker-$name.tgz"
          for program in firecracker jailer; do
            sudo install "release-$name/$program-$name" "/usr/local/bin/$program"
          done

      - name: Test what depends on the driver
        if: contains(fromJSON('["firecracker", "jailer", "qemu"]'), matrix.job)
        run: make test-kvm KVM_SETUPS=${{ matrix.job }}

      # The repository tests get Gitea with it.
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.job == 'everything'

      - name: Test everything, on Firecracker with the portable way of saving RAM
        if: matrix.job == 'everything'
        env:
          DORMOUSE_TEST_DRIVER: firecracker
          DORMOUSE_TEST_SAVE_RAM: full
        run: make test

      - name: Measure
        if: matrix.job == 'bench'
        shell: bash
        run: |
          make --silent bench-kvm | tee bench.md
          cat bench.md >>"$GITHUB_STEP_SUMMARY"

      - name: Follow the README on an Ubuntu that is as it comes
        if: matrix.job == 'first-day'
        shell: bash
        run: |
          test "$(sysctl -n kernel.apparmor_restrict_unprivileged_userns)" = 1
          make run
          target/release/dormouse status | grep 'driver firecracker'
          target/release/dormouse down

          make package
          sudo apt-get install --no-remove ./target/package/dormouse_*.deb
          sudo dormouse up
          sudo dormouse doctor
          sudo dormouse run -- true
          sudo dormouse status | grep 'driver firecracker'
