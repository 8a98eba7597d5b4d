"""`lab setup`: builds the guest's disk and kernels.

It needs Debian 12 on x86_64, root, apt and micromamba.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class KernelPackage(NamedTuple):
    """Where one of the guest's kernels comes from."""

    package: str
    """Debian's metapackage, which depends on the current build of that kernel."""
    suite: str


HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vfio-lab"
KERNELS = {
    "6.1": KernelPackage("linux-image-amd64", "bookworm"),
    "6.12": KernelPackage("linux-image-6.12-amd64", "bookworm"),
    "newest": KernelPackage("linux-image-amd64", "trixie-backports"),
}
CONTAINERDS = {"1": "trixie", "2": "forky"}
"""The Debian suite that has each major version of containerd."""
IMAGE_VERSION = "5"
"""Raise this when `build_image` makes something else, so that `setup` replaces a cached image."""
KUBERNETES = "1.34.3"
"""`scripts/common.sh` reads the version from the line above."""
KUBE_PROGRAMS = "etcd kube-apiserver kube-controller-manager kube-scheduler kubectl kubelet"
GUEST_PACKAGES = (
    "apparmor busybox-static containernetworking-plugins dbus debian-archive-keyring dpdk-dev "
    "iproute2 iptables kmod mount nvme-cli openssl pciutils procps python3 qemu-system-x86 runc "
    "systemd-sysv udev"
)

# The whole initramfs: load the disk drivers, mount the root and the script share.
INITRAMFS_INIT = """#!/busybox sh
for m in /modules/*; do /busybox insmod $m; done
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 -o noatime,nobarrier /dev/vda /new
/busybox mount -t 9p -o trans=virtio,ro lab /new/opt/lab
/busybox mount --move /dev /new/dev
exec /busybox switch_root /new /bin/bash /opt/lab/init
"""


def sh(script: str, cwd: str | None = None, **variables: object) -> None:
    """Runs a bash script, with the keywords as environment variables. Raises if a step fails."""
    env = os.environ | {name: str(value) for name, value in variables.items()}
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], cwd=cwd, env=env, check=True)


def with_suite(suite: str, script: str, cwd: str, **variables: object) -> None:
    """Runs a bash script that takes packages from a Debian suite, such as `trixie`.

    The script gives "${suite[@]}" to apt as options. For any suite but this machine's own, those
    name package lists under `cwd`, so this machine's lists stay as they are.
    """
    preamble = """[ "$SUITE" = bookworm ] && suite=(-qq -o APT::Sandbox::User=root) || {
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Codename: bookworm' | sed -n 1p)
        apt=$PWD/apt-$SUITE; mkdir -p "$apt"/{lists/partial,cache}
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $SUITE main" > "$apt/list"
        [ ! -s /etc/apt/sources.list ] || cat /etc/apt/sources.list >> "$apt/list"
        suite=(-qq -t "$SUITE" -o APT::Sandbox::User=root -o Dir::Etc::SourceList="$apt/list"
               -o Dir::State::Lists="$apt/lists" -o Dir::Cache="$apt/cache" -o Acquire::Languages=none)
        apt-get -o APT::Default-Release= "${suite[@]:0:1}" "${suite[@]:3}" update
    }
    """
    sh(preamble + script, cwd, SUITE=suite, DEBIAN_FRONTEND="noninteractive", **variables)


def has_igb() -> bool:
    """Whether QEMU has igb, the NIC with real VFs. Debian 12's own QEMU lacks it."""
    command = "qemu-system-x86_64 -device help | grep -q '\"igb\"'"
    return subprocess.run(command, shell=True, capture_output=True).returncode == 0


def build_full_kernel() -> None:
    """Compiles the kernel `full`, from Debian's 6.12 source and kernel-full.config.

    That kernel has no modules, and borrows 6.12's initramfs.
    """
    sh(
        "apt-get update -qq; apt-get install -qqy --no-install-recommends "
        "bc bison flex gcc libc6-dev libelf-dev make xz-utils",
        DEBIAN_FRONTEND="noninteractive",
    )
    with tempfile.TemporaryDirectory(dir=CACHE) as tmp:
        sh(
            """apt-get download -qq -o APT::Sandbox::User=root linux-source-6.12
              dpkg -x linux-source-*.deb .
              tar -xf usr/src/linux-source-6.12.tar.xz
              cd linux-source-6.12
              make -s tinyconfig > /dev/null
              scripts/kconfig/merge_config.sh -m .config "$CONFIG" > /dev/null
              make -s olddefconfig
              if grep =y "$CONFIG" | grep -vxFf .config; then echo "lab: these are not set"; exit 1; fi
              make -s -j"$(nproc)" KBUILD_BUILD_USER=lab KBUILD_BUILD_HOST=lab bzImage
              cp .config "$CACHE/config-full"
              mv arch/x86/boot/bzImage "$CACHE/vmlinuz-full" """,
            tmp,
            CONFIG=HERE / "kernel-full.config",
            CACHE=CACHE,
        )


def setup(args: argparse.Namespace) -> int:
    """Builds whatever the cache lacks, or with `--force` builds it all again."""
    if not (has_igb() and shutil.which("mmdebstrap")):
        _install_tools()
    CACHE.mkdir(parents=True, exist_ok=True)
    if args.force or not image_is_current():
        build_image()
    if args.kernel == "full" and (args.force or not (CACHE / "vmlinuz-full").exists()):
        build_full_kernel()
    print(f"lab: ready in {CACHE}")
    return 0


def _install_tools() -> None:
    """Installs on this machine what builds the guest, and a QEMU that can run it."""
    sh("apt-get update -qq")
    with tempfile.TemporaryDirectory() as tmp:
        install = 'apt-get "${suite[@]}" install -y --no-install-recommends'
        with_suite("bookworm", f"{install} debian-archive-keyring mmdebstrap e2fsprogs", tmp)
        with_suite("bookworm-backports", f"{install} qemu-system-x86", tmp)


def image_is_current() -> bool:
    """Whether the cache has a root disk of this `IMAGE_VERSION`."""
    stamp = CACHE / "image-version"
    return (CACHE / "root.img").exists() and stamp.exists() and stamp.read_text() == IMAGE_VERSION


def build_image() -> None:
    """Builds the guest's root disk, and each of `KERNELS` with its initramfs, into the cache."""
    with tempfile.TemporaryDirectory(dir=CACHE) as tmp:
        # Each step works on `root/` in that directory, which becomes the guest's file system.
        _install_debian(tmp)
        for major, suite in CONTAINERDS.items():
            _install_containerd(tmp, major, suite)
        for name, kernel in KERNELS.items():
            _install_kernel(tmp, name, kernel)
        sh(
            'mkfs.ext4 -q -O ^has_journal -d root root.img 6G; mv root.img "$CACHE"',
            tmp,
            CACHE=CACHE,
        )
    (CACHE / "image-version").write_text(IMAGE_VERSION)


def _install_debian(tmp: str) -> None:
    """Installs Debian from this machine's apt sources, and Kubernetes. No daemon is started."""
    sh(
        """apt-get update -qq
              sources=/etc/apt/sources.list.d/debian.sources
              [ -e $sources ] || sources=/etc/apt/sources.list
              mmdebstrap --quiet --variant=essential --include="$PACKAGES" bookworm root $sources
              micromamba create -qy -p "$PWD/kube" -c conda-forge etcd \
                  kubernetes-{node,server,client}=$KUBERNETES
              for p in $PROGRAMS; do cp kube/bin/$p root/usr/local/bin; done
              mkdir root/opt/lab""",
        tmp,
        PACKAGES=GUEST_PACKAGES,
        KUBERNETES=KUBERNETES,
        PROGRAMS=KUBE_PROGRAMS,
    )


def _install_containerd(tmp: str, major: str, suite: str) -> None:
    """Installs a later Debian's containerd, which needs no newer libc. Debian 12's has no CDI."""
    with_suite(
        suite,
        """apt-get "${suite[@]}" download containerd/$SUITE
                  dpkg -x containerd_$MAJOR*.deb containerd-$MAJOR
                  mv containerd-$MAJOR/usr/bin root/opt/containerd-$MAJOR
                  chroot root /opt/containerd-$MAJOR/containerd --version""",
        tmp,
        MAJOR=major,
    )


def _install_kernel(tmp: str, name: str, kernel: KernelPackage) -> None:
    """Puts a kernel's modules on the root disk, and the kernel and its initramfs into the cache.

    The initramfs has the modules that mounting the root and the job needs. They are numbered in
    the order in which they have to be loaded.
    """
    with_suite(
        kernel.suite,
        """real=$(apt-cache "${suite[@]:1}" depends $PACKAGE | awk '/Depends: linux-image/ {print $2}')
                  version=${real#linux-image-}
                  parts=$(apt-cache "${suite[@]:1}" depends $real | awk '/Depends: linux-.*-amd64/ {print $2}')
                  apt-get "${suite[@]}" download $real $parts
                  for part in *"$version"_*.deb; do dpkg -x $part k$NAME; done
                  cp "$(find k$NAME -type f -name 'vmlinuz*')" "$CACHE/vmlinuz-$NAME"
                  mkdir -p root/lib/modules i$NAME/{modules,dev,new}
                  cp "$(find k$NAME -type f -name 'config*' -print -quit)" root/boot/config-$version
                  mv "$(find k$NAME -type d -path "*/lib/modules/$version")" root/lib/modules
                  chroot root depmod $version
                  n=10
                  for m in $(chroot root modprobe -qS $version --show-depends -a \
                          virtio_pci virtio_blk crc32c_generic ext4 9pnet_virtio 9p |
                          awk '$1 == "insmod" && !seen[$2]++ {print $2}'); do
                      n=$((n + 1)); xz -dcf root$m > i$NAME/modules/$n.ko
                  done
                  cd i$NAME
                  cp ../root/bin/busybox .
                  printf %s "$INIT" > init; chmod +x init
                  find . | ./busybox cpio -o -H newc > "$CACHE/initrd-$NAME" """,
        tmp,
        NAME=name,
        PACKAGE=kernel.package,
        CACHE=CACHE,
        INIT=INITRAMFS_INIT,
    )
