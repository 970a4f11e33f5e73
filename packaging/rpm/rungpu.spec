# The files come from the trees that scripts/package has staged.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none

Name: rungpu
Version: %{rungpu_version}
Release: 1
Summary: Gives containers NVIDIA or AMD GPUs, and shares them out
License: Apache-2.0 AND MIT AND MPL-2.0
Recommends: (runc or crun)

%description
An OCI runtime shim and a prestart hook that put the host's GPUs, and NVIDIA's
driver, into containers, and keep two containers from taking the same GPU.

%package nvidia-compat
Summary: rungpu under the names of NVIDIA's container toolkit
BuildArch: noarch
Requires: rungpu >= %{version}
Provides: nvidia-container-toolkit = 1.20.0-1
Provides: nvidia-container-toolkit-base = 1.20.0-1
Provides: libnvidia-container-tools = 1.20.0-1
# Not Obsoletes, which would make an update replace NVIDIA's packages unasked.
Conflicts: nvidia-container-toolkit, nvidia-container-toolkit-base, libnvidia-container-tools

%description nvidia-compat
Links that let engines and scripts which were set up for NVIDIA's container
toolkit use rungpu unchanged.

%package amd-compat
Summary: rungpu under the name of AMD's container runtime
BuildArch: noarch
Requires: rungpu >= %{version}
Conflicts: amd-container-toolkit

%description amd-compat
The link amd-container-runtime, which Docker looks for before its --gpus flag
asks for AMD's GPUs.

%install
cp -a %{stage}/rungpu/. %{stage}/rungpu-nvidia-compat/. %{stage}/rungpu-amd-compat/. %{buildroot}
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%post
getent group rungpu >/dev/null || groupadd --system rungpu || true
if [ -d /run/systemd/system ]; then
    systemd-tmpfiles --create rungpu.conf || true
    systemctl daemon-reload || true
    systemctl start rungpu-fence.socket || true
    systemctl start --no-block rungpu-warm.service rungpu-enforce.timer || true
fi
if [ "$1" -gt 1 ]; then
    rungpuctl doctor --spelling || true
else
    echo "To set this host up for GPU containers, run: sudo rungpuctl setup"
fi

# In an upgrade this runs last, and must not undo the new package's work.
%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl stop rungpu-enforce.timer rungpu-fence.socket 'rungpu-fence@*' || true
    rungpuctl fence-off || true
fi

%post nvidia-compat
config=/etc/nvidia-container-runtime/config.toml
[ -e $config ] || nvidia-ctk --quiet config --config-file=$config --in-place || true
rungpuctl warm 2>/dev/null || true

%files
%dir /etc/rungpu
%config(noreplace) /etc/rungpu/config.toml
/usr/bin/rungpu*
/usr/lib/systemd/system/rungpu-warm.service
/usr/lib/systemd/system/multi-user.target.wants/rungpu-warm.service
/usr/lib/systemd/system/rungpu-enforce.*
/usr/lib/systemd/system/timers.target.wants/rungpu-enforce.timer
/usr/lib/systemd/system/rungpu-fence*
/usr/lib/systemd/system/sockets.target.wants/rungpu-fence.socket
/usr/lib/sysusers.d/rungpu.conf
/usr/lib/tmpfiles.d/rungpu.conf
/usr/lib/udev/rules.d/90-rungpu.rules
/usr/share/bash-completion/completions/rungpuctl
/usr/share/fish/vendor_completions.d/rungpuctl.fish
/usr/share/zsh/site-functions/_rungpuctl
/usr/share/man/man1/rungpu*
/usr/share/doc/rungpu
/usr/share/rungpu

%files nvidia-compat
/usr/bin/nvidia-*
/usr/share/doc/rungpu-nvidia-compat

%files amd-compat
/usr/bin/amd-container-runtime
/usr/share/doc/rungpu-amd-compat
