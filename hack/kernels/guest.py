"""Boots a kernel under qemu, and runs one command in it.

The guest sees the host's files, but its writes reach only one shared folder. Its only link leads
to a control plane, which runs outside because emulation would make it twenty times slower.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hack.kernels import images
from hack.testbed import SetupError
from hack.testbed.control_plane import GUEST_VARIABLE, ControlPlane

_QEMU = "qemu-system-x86_64"
_PROGRAMS = (_QEMU, "busybox", "depmod", "dpkg-deb", "mmdebstrap")
_TAP = "guest"
# With addresses that stay the same, qemu translates a program once and not at each start.
_FOR_SPEED = "norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests"
_COMPLAINT = re.compile(r"^\[[ \d.]+\] (?:WARNING: |BUG: |kernel BUG |Oops).*", re.MULTILINE)
# kube-proxy's IPVS mode would load br_netfilter in mid-test, with its first external IP. Networks
# that were built without that module would then refuse every frame on their LAN.
_SCRIPT = """\
exec </dev/null >/dev/ttyS1 2>&1
stty -F /dev/ttyS1 -opost
{exports}
ln -s {modules} /lib/modules/
modprobe --all virtio_net sctp br_netfilter && cd {directory} && {command}
echo $? >{status}
stty -F /dev/ttyS1 opost  # waits for the output to drain
exec busybox reboot -f
"""


def check_host() -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise SetupError("the guest runs this machine's programs, so it must be Linux on x86-64")
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    if missing := [program for program in _PROGRAMS if not shutil.which(program, path=path)]:
        raise SetupError(
            f"{', '.join(missing)} missing; `make test-kernels` installs what it needs"
        )


def run(kernel: images.Kernel, command: Sequence[str], folder: Path, timeout: float) -> int:
    """Return the command's exit status. `folder` is the shared one, and gets the logs."""
    folder.mkdir(parents=True)
    status, console = folder / "status", folder / "console.log"
    images.write_initramfs(kernel, folder / "initramfs")
    with ControlPlane(folder / "control-plane") as control_plane:
        control_plane.connect_guest(_TAP)
        environment = os.environ | {GUEST_VARIABLE: str(control_plane.folder)}
        script = _SCRIPT.format(
            exports=shlex.join(["export", *_assignments(environment)]),
            modules=shlex.quote(str(kernel.modules)),
            directory=shlex.quote(str(Path.cwd())),
            command=shlex.join(command),
            status=shlex.quote(str(status)),
        )
        (folder / "run").write_text(script)
        try:
            with control_plane.namespace.entered():
                subprocess.run(
                    _qemu(kernel, folder), stdin=subprocess.DEVNULL, timeout=timeout, check=True
                )
        except subprocess.SubprocessError as error:
            raise SetupError(f"{error}\nThe kernel's log is {console}") from None

    log = console.read_text(errors="replace")
    if not status.exists():
        raise SetupError(f"the guest stopped early; {console} ends:\n{log[-2000:]}")
    if complaint := _COMPLAINT.search(log):
        raise SetupError(f"the kernel complained in {console}:\n{complaint[0]}")
    return int(status.read_text())


def _assignments(environment: dict[str, str]) -> list[str]:
    """Only what tests depend on: the script stays among the logs, which people pass around."""
    wanted = ("PATH", "HOME", "LANG", "KUBEBUILDER_ASSETS", "API_SERVER_VERSION")
    return [
        f"{name}={value}"
        for name, value in environment.items()
        if name in wanted or name.startswith("KPROXY_TESTBED_")
    ]


def _qemu(kernel: images.Kernel, folder: Path) -> list[str]:
    options = [
        ("-accel", "tcg"),
        # The guest's clock counts instructions, one a nanosecond. However slow or busy the host
        # is, tests see a machine of the same speed, and their deadlines hold.
        ("-icount", "shift=0"),
        ("-smp", "1"),
        ("-m", "2048"),
        ("-display", "none"),
        ("-kernel", kernel.image),
        ("-initrd", folder / "initramfs"),
        ("-append", f'console=ttyS0 loglevel=5 panic=-1 {_FOR_SPEED} shared="{folder}"'),
        ("-serial", f"file:{folder}/console.log"),
        ("-serial", "stdio"),
        ("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        ("-virtfs", f"local,path={folder},mount_tag=shared,security_model=none"),
        ("-netdev", f"tap,id=link,ifname={_TAP},script=no,downscript=no"),
        ("-device", "virtio-net-pci,netdev=link,romfile="),
        ("-device", "virtio-rng-pci"),
    ]
    return ["nice", _QEMU, "-nodefaults", "-no-reboot", *(str(w) for pair in options for w in pair)]
