#!/usr/bin/env bash
# For `make test-arm`: on_arm.sh PYTHON PINS...
#
# Runs the aarch64 wheel under qemu-user, with pages of 64 KiB. That checks its instructions and its
# use of pages. It cannot check speed or the order of memory, which stay those of this machine.
set -euo pipefail
cd "$(dirname "$0")/../.."
host_python=$1
shift
arm=$PWD/build/arm
mkdir -p "$arm"

# Debian 12 has Python 3.11.
[[ -x $arm/root/usr/bin/python3.11 ]] ||
    mmdebstrap --variant=extract --architectures=arm64 --include=python3,libstdc++6,libgomp1 \
        bookworm "$arm/root"

# torch crashes unless these describe the processor that qemu plays. It finds them before the real ones.
mkdir -p "$arm/root/proc"
for ((cpu = 0; cpu < $(nproc --all); cpu++)); do
    registers=$arm/root/sys/devices/system/cpu/cpu$cpu/regs/identification
    mkdir -p "$registers"
    echo 0x414fd0c1 >"$registers/midr_el1"
    printf '%s\t: %s\n' processor "$cpu" Features "fp asimd" "CPU implementer" 0x41 \
        "CPU architecture" 8 "CPU variant" 0x4 "CPU part" 0xd0c "CPU revision" 1
    echo
done >"$arm/root/proc/cpuinfo"

install=("$host_python" -m pip install --quiet --no-compile --python-version 3.11 --only-binary :all:
    --platform=manylinux2014_aarch64 --platform=manylinux_2_{17..36}_aarch64)
if [[ ! -e $arm/packages/pins || $(<"$arm/packages/pins") != "$*" ]]; then
    rm -rf "$arm/packages"
    "${install[@]}" --target "$arm/packages" "$@" dist/*_aarch64.whl \
        hypothesis pytest pytest-timeout pytest-xdist
    echo "$*" >"$arm/packages/pins"
fi

# The tests are copied, since beside them lies the package with this machine's kernel.
rm -rf "$arm/work"
"${install[@]}" --target "$arm/work" --no-deps dist/*_aarch64.whl
cp -r tests pyproject.toml "$arm/work"
mkdir "$arm/work/benchmarks"
cp benchmarks/*.py "$arm/work/benchmarks"

# qemu's other build aborts if a forked child starts a thread.
# Without random addresses, whether qemu finds room for a library's large pages is not left to chance.
# Children start this script too, since it gives its own path as Python's.
cat >"$arm/python" <<END
#!/bin/sh
export PYTHONHOME="$arm/root/usr" PYTHONPATH="$arm/work:$arm/packages"
exec setarch --addr-no-randomize qemu-aarch64-static -cpu neoverse-n1 \\
    -L "$arm/root" -0 "\$0" "$arm/root/usr/bin/python3.11" "\$@"
END
chmod +x "$arm/python"
unset PYTHONDONTWRITEBYTECODE
export QEMU_PAGESIZE=65536
"$arm/python" -c 'import mmap; assert mmap.PAGESIZE == 65536, "qemu 9 and later have no large pages"'

"$host_python" -m tests.platforms.exchange "$arm/work/x86"
(cd "$arm/work" && "$arm/python" -m tests.platforms.exchange arm --read x86)
"$host_python" -m tests.platforms.exchange "$arm/work/x86-again" --read "$arm/work/arm"

cd "$arm/work"
pytest=("$arm/python" -m pytest -n 2 --dist worksteal --timeout 1800)
# With qemu's large pages a mapping does not see its file grow, as the digest index's does in these.
growing=(
    tests/store/capacity/test_preflight.py
    tests/store/lifecycle/test_sync.py::test_a_slow_sync_holds_up_no_write_and_no_sample
)
# qemu ignores `ulimit -v` and MADV_POPULATE_WRITE, and gives a forked child its parent's start time.
impossible=(
    tests/store/capacity/test_outlook.py::test_the_ring_must_fit_in_the_address_space
    tests/store/capacity/test_full_volumes.py::test_columns_that_a_snapshot_shares_move_to_ram
    tests/store/test_broken_locks.py::test_a_worker_that_outlives_its_run_holds_the_directory
)
"${pytest[@]}" "${growing[@]/#/--deselect=}" "${impossible[@]/#/--deselect=}" \
    tests/kernel tests/format/test_format.py tests/store
env --unset=QEMU_PAGESIZE "${pytest[@]}" "${growing[@]}"
