//! `rungpuctl report` has what a maintainer needs, and nothing that names the host or its people.

use crate::sim::{Host, VERSION, Way, sh};

#[test]
fn it_describes_the_host_without_naming_it() {
    Host::with_gpus(2).run(|sim| {
        sh("hostname atlas.example.org; useradd --no-create-home --uid 1700 carol");
        let (uuid, token) = (sim.uuid(1), "0123456789abcdef0123456789abcdef");
        sim.config(&format!(
            "# a note\ndebug-log = '/home/carol/atlas.log'\n[allocator]\npool = '{uuid}'"
        ));
        let bundle = sim.bundle().twin("carol_train").env(&format!("RUNGPU_LEASE={token}"));
        bundle.refused(Way::Shim, &[token]);

        let report = sh("rungpuctl report");
        for private in
            ["atlas", "example.org", "carol", "a note", token, &uuid[4..12], &sim.uuid(0)[4..12]]
        {
            assert!(!report.contains(private), "{private} is in:\n{report}");
        }
        for wanted in [
            concat!("rungpu   ", env!("CARGO_PKG_VERSION")),
            "runtime  runc version",
            "pool = 'GPU-<uuid-1>'",
            "0000:1e:00.0  GPU-<uuid-1>",
            "ok       gpus",
            &format!("libcuda.so.{VERSION}"),
            "120:255",
            "rungpu run <user-1>_train",
            "RUNGPU_LEASE names <id-1>",
        ] {
            assert!(report.contains(wanted), "no {wanted} in:\n{report}");
        }
    });
}

#[test]
fn it_works_without_a_driver_and_with_a_broken_config() {
    Host::without_driver().run(|sim| {
        sim.config("runtims = 3");
        let report = sh("rungpuctl report");
        for wanted in ["module   not found", "runtims = 3", "unknown key", "does not answer"] {
            assert!(report.contains(wanted), "no {wanted} in:\n{report}");
        }
    });
}
