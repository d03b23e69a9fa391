# Unpacks what guests are made of from Debian's packages, into a cache that all checkouts share.
# apt runs with a state of its own, so the host's is left alone. Sourced by the scripts that need it.

CACHE=${BAREVERBS_GUEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/bareverbs-guest}
KERNELS=(6.1 6.12 newest)
declare -A SUITE_OF_KERNEL=([6.1]=bookworm [6.12]=trixie [newest]=trixie-backports)
KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg
USERLAND_PACKAGES=(busybox ibverbs-utils ibverbs-providers rdmacm-utils perftest iproute2 strace)
# rxe asks for crc32 at run time, so no module names it as a dependency.
MODULES=(virtio_pci 9pnet_virtio 9p mlx5_ib rdma_ucm rdma_rxe crc32_generic dummy veth sch_netem udmabuf)
PATH=$PATH:/usr/sbin:/sbin

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# Installs the few things that must be on the host itself.
install_host_tools() {
    local need missing=() as_root=()
    command -v apt-get > /dev/null || die "guests are built with apt, so the host must be Debian or derived from it"
    for need in cpio:cpio modinfo:kmod xz:xz-utils zstd:zstd cc:gcc strip:binutils; do
        command -v "${need%:*}" > /dev/null || missing+=("${need#*:}")
    done
    [[ -e $KEYRING ]] || missing+=(debian-archive-keyring)
    [[ -e /usr/include/stdio.h ]] || missing+=(libc6-dev)
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    echo "installing ${missing[*]}" >&2
    "${as_root[@]}" apt-get -qq update >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" >&2
}

private_apt() {
    local tool=$1 state=$CACHE/apt
    shift
    "$tool" -qq -oDir::Etc::SourceList="$state/sources.list" -oDir::Etc::SourceParts="$state/none" \
        -oDir::Etc::PreferencesParts="$state/none" -oDir::State::Lists="$state/lists" \
        -oDir::State::status="$state/status" -oDir::Cache="$state/cache" -oDir::Cache::pkgcache=packages.bin \
        -oAPT::Sandbox::User="$(id -un)" -oAPT::Install-Recommends=0 -oAcquire::Retries=3 \
        -oAcquire::Languages=none "$@"
}

# Reads the package lists, from the mirror that the host uses, unless that was done in the last hour.
update_lists() {
    local state=$CACHE/apt mirror suite
    [[ -z $(find "$state/updated" -mmin -60 2> /dev/null) ]] || return 0
    mirror=${BAREVERBS_DEBIAN_MIRROR:-$(apt-get indextargets --no-release-info --format '$(REPO_URI)' |
        sed -n '\|/debian/$|p' | sed -n 1p)}
    [[ $mirror ]] || die "apt's configuration names no Debian mirror; set BAREVERBS_DEBIAN_MIRROR"
    mkdir -p "$state"/{lists/partial,cache,none}
    : > "$state/status"
    for suite in "${SUITE_OF_KERNEL[@]}"; do
        echo "deb [arch=amd64 target=Packages signed-by=$KEYRING] $mirror $suite main"
    done > "$state/sources.list"
    private_apt apt-get update --error-on=any >&2
    touch "$state/updated"
}

# cached NAME RECIPE [ARGUMENT...]: prints the folder that RECIPE has filled, running it there if need be.
# The arguments are part of the folder's name, so changing them fetches afresh.
cached() {
    local name=$1 folder
    shift
    folder=$CACHE/$name-$(cksum <<< "$*" | cut -d' ' -f1)
    if [[ ! -d $folder ]]; then
        mkdir -p "$CACHE"
        (
            flock 9
            [[ ! -d $folder ]] || exit 0
            install_host_tools
            update_lists
            echo "fetching $name" >&2
            rm -rf "$folder.new"
            mkdir "$folder.new"
            cd "$folder.new"
            "$@" >&2
            mv "$folder.new" "$folder"
        ) 9> "$CACHE/lock"
    fi
    echo "$folder"
}

pack() { (cd "$1" && find . | cpio --quiet --create --format=newc --owner=0:0); }

extract_debs() {
    local deb
    for deb in debs/*.deb; do dpkg-deb --extract "$deb" tree; done
    rm -r debs
}

# unpack_alone PACKAGE[/SUITE]...
unpack_alone() {
    mkdir debs
    (cd debs && private_apt apt-get download "$@")
    extract_debs
}

# unpack_with_dependencies SUITE PACKAGE...
unpack_with_dependencies() {
    mkdir -p debs/partial
    private_apt apt-get --download-only --target-release "$1" -oDir::Cache::archives="$PWD/debs" install "${@:2}"
    extract_debs
}

build_userland() {
    local folder
    unpack_with_dependencies trixie "$@"
    rm -rf tree/usr/share tree/usr/lib/x86_64-linux-gnu/{gconv,perl*}
    mkdir -p tree/{proc,sys,dev,tmp,run}
    for folder in bin sbin lib lib64; do ln -sfn "usr/$folder" "tree/$folder"; done
    pack tree > root.cpio
}

# Copies a module and what it depends on, decompressed since that is slow under emulation.
add_module() {
    local name=${1//-/_} file needed
    [[ ! -e initrd/modules/$name.ko ]] || return 0
    file=$(find tree -name "${name//_/[-_]}.ko*" -print -quit)
    [[ $file ]] || return 0 # It is built in.
    xz --decompress --stdout --force "$file" > "initrd/modules/$name.ko"
    modinfo --field depends "initrd/modules/$name.ko" | tr ,- ' _' > "initrd/modules/$name.needs"
    for needed in $(< "initrd/modules/$name.needs"); do add_module "$needed"; done
}

# Takes the ELF image out of a bzImage. QEMU boots it through the PVH entry, which saves seconds each time.
decompress_kernel() {
    local image=$1 sectors offset length
    sectors=$(od -An -tu1 -j497 -N1 "$image")
    read -r offset length < <(od -An -tu4 -j584 -N8 "$image")
    # The payload's last four bytes hold its size, and are no part of the stream.
    dd if="$image" of=payload bs=1M iflag=skip_bytes,count_bytes status=none \
        skip=$(((sectors + 1) * 512 + offset)) count=$((length - 4))
    zstd --decompress --stdout payload 2> /dev/null || xz --decompress --stdout payload
    rm payload
}

# build_kernel SUITE MODULE...
build_kernel() {
    local suite=$1 image parts module
    image=$(private_apt apt-cache depends "linux-image-amd64/$suite" | grep -o 'linux-image-[0-9].*')
    # Newer image packages are empty, and depend on their parts.
    parts=$(private_apt apt-cache depends "$image" | grep -oE 'linux-(binary|modules)-[0-9].*') || parts=$image
    unpack_alone $parts
    decompress_kernel "$(find tree -type f -name 'vmlinuz*' ! -name '*.*sig*' -print -quit)" > vmlinux
    mkdir -p initrd/modules
    for module in "${@:2}"; do add_module "$module"; done
    pack initrd > modules.cpio
    rm -r tree initrd
}

# Each of these prints a folder of the cache.
qemu_folder() { cached qemu unpack_with_dependencies trixie-backports qemu-system-x86; }
userland_folder() { cached userland build_userland "${USERLAND_PACKAGES[@]}"; }
kernel_folder() { cached "linux-$1" build_kernel "${SUITE_OF_KERNEL[$1]}" "${MODULES[@]}"; }
kernel_headers_folder() { cached "headers-$1" unpack_alone "linux-libc-dev/${SUITE_OF_KERNEL[$1]}"; }
libibverbs_headers_folder() { cached libibverbs-dev unpack_alone libibverbs-dev/trixie; }
