#!/bin/sh
# Usage: package.sh PROGRAM FOLDER. Puts a .deb and a tarball of a built program in the folder, with their checksums.
set -eu
umask 022
program=$(realpath "$1")
out=$(realpath -m "$2")
cd "$(dirname "$0")/.."

version=$("$program" --version | cut -d' ' -f2)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$out"

arch=$(dpkg --print-architecture) qemu='qemu-system-x86'
[ "$arch" != arm64 ] || qemu='qemu-system-arm'
name=dormouse-$version-$(uname -m)-linux
tree=$stage/$name
install -D "$program" "$tree/dormouse"
install -D -m 644 -t "$tree" README.md CHANGELOG.md LICENSE packaging/dormouse.service packaging/needrestart.conf
install -t "$tree" packaging/apparmor-profile packaging/release-cgroup
find docs -type f -exec install -D -m 644 {} "$tree/{}" \;
tar --create --directory "$stage" --sort name --owner 0 --group 0 --numeric-owner "$name" |
    gzip --no-name "-${PACKAGE_LEVEL:-9}" >"$out/$name.tar.gz"

root=$stage/deb
install -D -t "$root/usr/bin" "$tree/dormouse"
install -D -t "$root/usr/lib/dormouse" packaging/apparmor-profile packaging/release-cgroup
install -D -m 644 packaging/needrestart.conf "$root/etc/needrestart/conf.d/dormouse.conf"
install -D -m 644 -t "$root/usr/lib/systemd/system" packaging/dormouse.service
install -D -m 644 -t "$root/usr/share/doc/dormouse" README.md CHANGELOG.md
cp -r "$tree/docs" "$root/usr/share/doc/dormouse"
printf 'Copyright: the dormouse project\nLicense: Apache-2.0, in /usr/share/common-licenses/Apache-2.0\n' \
    >"$root/usr/share/doc/dormouse/copyright"
for pair in bash:bash-completion/completions/dormouse zsh:zsh/vendor-completions/_dormouse \
    fish:fish/vendor_completions.d/dormouse.fish; do
    "$program" completions "${pair%%:*}" >"$stage/completions"
    install -D -m 644 "$stage/completions" "$root/usr/share/${pair#*:}"
done

install -D -t "$root/DEBIAN" packaging/postinst packaging/prerm packaging/postrm
echo /etc/needrestart/conf.d/dormouse.conf >"$root/DEBIAN/conffiles"
libc=$(objdump -p "$program" | sed -n 's/.*GLIBC_\([0-9.]*\)$/\1/p' | sort -V | tail -n 1)
# A pre-release sorts before its release.
deb_version=$(echo "$version" | tr - '~')
sed "s/@VERSION@/$deb_version/; s/@LIBC@/$libc/; s/@SIZE@/$(du -sk "$root/usr" | cut -f1)/" packaging/control |
    sed "s/@ARCH@/$arch/; s/@QEMU@/$qemu/" >"$root/DEBIAN/control"
(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
deb=dormouse_${version}_$arch.deb
dpkg-deb --root-owner-group -Zgzip "-z${PACKAGE_LEVEL:-9}" --build "$root" "$out/$deb" >/dev/null

cd "$out"
sha256sum "$deb" "$name.tar.gz" >SHA256SUMS
printf '%s\n' "$out/$deb" "$out/$name.tar.gz"
