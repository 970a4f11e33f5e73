//! What passes through the shim to runc, old and new, and to crun.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::unix::net::UnixListener;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use crate::sim::{Cgroups, Host, Sim, Way, command, downloaded, run, sh, write};

fn beneath_the_shim(part: impl Fn(&Sim, &str)) {
    Host::with_gpus(2).cgroups(Cgroups::V1).run(|sim| {
        let newer = downloaded("runc/bin/runc").map(|path| path.display().to_string());
        for runtime in ["runc", "crun"].into_iter().chain(newer.as_deref()) {
            sim.config(&format!("runtimes = [{runtime:?}]"));
            part(sim, runtime);
        }
    });
}

#[test]
fn features_descriptors_and_exit_codes() {
    beneath_the_shim(|sim, runtime| {
        let [ours, theirs] =
            ["rungpu", runtime].map(|program| run(&mut command(&format!("{program} features"))));
        assert_eq!((ours.code, ours.stdout), (theirs.code, theirs.stdout));

        let bundle = sim.bundle().gpus("1");
        bundle.run_command(Way::Shim, "gpus; cat <&3; ls /proc/$$/fd | wc -l; exit 9");
        write("/run/handed", "handed down\n");
        let outcome = run(command("sh -c")
            .arg("rungpu run --preserve-fds 1 c 3</run/handed")
            .current_dir(&bundle.dir));
        assert!(
            outcome.stdout.starts_with("1\nhanded down\n") && outcome.code == Some(9),
            "{runtime}: {outcome:#?}"
        );
    });
}

#[test]
fn the_console_socket() {
    beneath_the_shim(|sim, runtime| {
        let bundle = sim.bundle().gpus("1").edit(|spec| spec["process"]["terminal"] = true.into());
        bundle.run_command(Way::Shim, "gpus; exec sleep 600");
        let socket = bundle.dir.join("console");
        let listener = UnixListener::bind(&socket).unwrap();
        assert!(
            bundle
                .call(Way::Shim, &format!("run -d --console-socket {}", socket.display()))
                .status()
                .unwrap()
                .success()
        );

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut received = RecvAncillaryBuffer::new(&mut space);
        let connection = listener.accept().unwrap().0;
        recvmsg(
            connection,
            &mut [IoSliceMut::new(&mut [0; 64])],
            &mut received,
            RecvFlags::empty(),
        )
        .unwrap();
        let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = received.drain().next() else {
            panic!("{runtime} sent no terminal");
        };
        let (terminal, mut first) = (descriptors.next().unwrap(), [0]);
        rustix::io::read(&terminal, &mut first).unwrap();
        assert_eq!(&first, b"1");
        run(&mut bundle.call(Way::Shim, "delete --force")).success();
    });
}

#[test]
fn cruns_config_flag_is_honoured() {
    Host::with_gpus(2).cgroups(Cgroups::V1).run(|sim| {
        sim.config("runtimes = ['crun']");
        let bundle = sim.bundle().gpus("1");
        bundle.run_command(Way::Shim, "gpus; probe load libcuda.so.1");
        let dir = bundle.dir.display();
        sh(&format!("cd {dir}; cp config.json /run/sim/other.json; mv config.json named.json"));
        for call in [
            format!("cd {dir}; rungpu run --config named.json c"),
            format!("cd /run/sim; rungpu run -b {dir} -f other.json c"),
        ] {
            assert_eq!(sh(&call), "1\nlibcuda 550.54.14");
        }
    });
}
