#!/usr/bin/env bash
# Runs soft_roce.py over real verbs, between two soft-RoCE devices in a QEMU guest that has no network and sees
# this machine's files read-only. Needs no root, KVM or RDMA hardware.
#
# Usage, on Debian: benchmarks/soft_roce.sh [an unpacked linux-image package; downloaded if not given]
# Packages: qemu-system-x86 busybox-static kmod iproute2 ibverbs-providers. Python: $PYTHON, or .venv, with NIXL.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
for tool in qemu-system-x86_64 busybox depmod modprobe ip tc rdma "$python"; do
    command -v "$tool" >/dev/null || { echo "$tool is missing; see the top of $0" >&2; exit 2; }
done
system_verbs=$(ldconfig -p | awk '$1 == "libibverbs.so.1" && !found++ { print $NF }')
[ -n "$system_verbs" ] || { echo "libibverbs is missing; see the top of $0" >&2; exit 2; }
nixl=$(cd "$root" && "$python" -c 'from kvtransfer.transports.nixl import load_bindings as b; print(b().__file__)')
bundled_verbs=$(echo "$(dirname "$nixl")".libs/libibverbs-*)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/initramfs/{bin,host,modules} "$work/kernel/lib/modules"

kernel=${1:-$work/download}
if [ $# -eq 0 ]; then
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
    (cd "$work" && apt-get download "$package" && dpkg -x ./*.deb "$kernel")
fi
image=$(echo "$kernel"/boot/vmlinuz-*)
version=${image##*/vmlinuz-}

cp -rs "$(realpath "$(find "$kernel" -type d -path "*/lib/modules/$version")")" "$work/kernel/lib/modules/"
depmod -b "$work/kernel" "$version"
modules=$(
    modprobe -d "$work/kernel" -S "$version" --show-depends -a \
        virtio_pci 9pnet_virtio 9p veth sch_netem crc32_generic rdma_rxe |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }'
)
for module in $modules; do
    cp "$module" "$work/initramfs/modules/"
    echo "/modules/${module##*/}" >>"$work/initramfs/modules/order"
done

cp "$(command -v busybox)" "$work/initramfs/bin/"
cat >"$work/initramfs/init" <<EOF
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in \$(cat /modules/order); do insmod \$module 2>/dev/null; done
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/shm
ulimit -l unlimited
export PATH="$PATH" UCX_IB_GID_INDEX=0 PYTHONDONTWRITEBYTECODE=1
# On so slow a device UCX would copy through buffers of its own; a real NIC writes straight into the pool.
export UCX_ZCOPY_THRESH=1
# NIXL's own libibverbs has no driver for soft-RoCE.
/bin/busybox chroot /host /bin/sh -ec '
    mount --bind "$system_verbs" "$bundled_verbs"
    ip link set lo up
    echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
    ip link add borrower mtu 4200 type veth peer name lender mtu 4200
    ip link set borrower up
    ip link set lender up
    rdma link add rxe0 type rxe netdev borrower
    rdma link add rxe1 type rxe netdev lender
    cd "$root"
    "$python" -m benchmarks.soft_roce'
echo "guest status \$?"
/bin/busybox poweroff -f
EOF
chmod +x "$work/initramfs/init"
(cd "$work/initramfs" && find . | busybox cpio -o -H newc 2>/dev/null) >"$work/initramfs.cpio"

timeout --foreground 600 qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 2048 -nic none -no-reboot \
    -display none -serial stdio -kernel "$image" -initrd "$work/initramfs.cpio" \
    -append "console=ttyS0 quiet loglevel=1 panic=-1" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null | tee "$work/log"
grep -q '^guest status 0' "$work/log"
