//! What `doctor` says of Slurm's files and Podman's.

use super::SLURM;
use crate::doctor::{finds, is_mended_by};
use crate::sim::schedulers::slurm::install_our_files;
use crate::sim::{Host, sh, write};

const CHECK: &str = "scheduler";

#[test]
fn it_finds_each_line_that_is_missing() {
    Host::with_gpus(2).run(|sim| {
        sh("rm -rf /etc/slurm*; ln -s /bin/true /usr/local/bin/slurmd; rungpuctl warm");
        finds(CHECK, "warning", "scheduler = \"slurm\"");
        sim.config(SLURM);
        finds(CHECK, "warning", "cannot find slurm.conf");
        install_our_files();
        is_mended_by("true");

        for (file, key, level, outcome) in [
            ("cgroup.conf", "ConstrainDevices", "error", "can open every GPU"),
            ("slurm.conf", "TaskPlugin", "error", "can open every GPU"),
            ("slurm.conf", "Epilog", "warning", "outlive their jobs"),
        ] {
            sh(&format!("sed -i 's/^{key}/#&/' /etc/slurm/{file}"));
            assert_eq!(finds(CHECK, level, outcome), format!("sudoedit /etc/slurm/{file}"));
            install_our_files();
        }
        sh("rm /etc/slurm/oci.conf");
        is_mended_by(&finds(CHECK, "warning", "srun --container"));
        sh("chmod -x /usr/local/share/rungpu/slurm/epilog");
        is_mended_by(&finds(CHECK, "error", "not executable"));

        // As admins write them.
        write("/etc/slurm/cgroup.conf", "constraindevices = YES # since May\r\n");
        write("/etc/slurm/slurm.conf", "Include site.conf\nEpilog=/etc/slurm/epilog.d/*\n");
        write("/etc/slurm/site.conf", "ClusterName=lab TaskPlugin=task/affinity,\\\ntask/cgroup\n");
        let epilog = "/etc/slurm/epilog.d/50-gpus";
        sh("cp /bin/dash /run/slurmd");
        let after_a_job = format!("SLURM_JOB_ID=7 /run/slurmd -c '{epilog}; :'");
        let in_its_own_way = "verb=evict\nrungpuctl $verb --job=$SLURM_JOB_ID";
        write(epilog, format!("#!/bin/sh\n{in_its_own_way}\n"));
        sh(&format!("chmod +x {epilog}; SLURM_JOB_ID=7 {epilog}"));
        finds(CHECK, "warning", "has not been seen to run");
        is_mended_by(&after_a_job);
        write(epilog, "#!/bin/sh\nexit 0\nrungpuctl evict --job $SLURM_JOB_ID\n");
        sh(&format!("chmod +x {epilog}; {after_a_job}"));
        finds(CHECK, "warning", "has not been seen to run");
        is_mended_by(&format!("ln -sf /usr/local/share/rungpu/slurm/epilog {epilog}"));

        sh("ln -s /bin/true /usr/local/bin/podman");
        is_mended_by(&finds(CHECK, "warning", "cgroup_manager"));
        sh("mkdir -p /run/systemd/system");
        finds(CHECK, "warning", "no TaskProlog");
    });
}
