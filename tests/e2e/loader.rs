//! The `ld.so.cache` that we write, as the real loaders and `ldconfig` read it.

use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::fs;

use crate::sim::{Bundle, Host, LIBDIR, Libc, Library, Sim, Way, downloaded, sh};

/// An image with libraries that only its cache can find, under names that test the order.
fn image(sim: &Sim, libc: &Libc) -> (Bundle, String) {
    let bundle = sim.bundle_with(libc.clone()).gpus("0");
    let names = "liba.so.1 libcuda-x.so.1 libcudart.so.12 libcudart.so.9 libnvidia.so libnv9.so \
                 libnv10.so libz_.so";
    for name in names.split(' ') {
        Library::new(name, name).install(bundle.path(&format!("/opt/app/{name}")));
    }
    bundle.write("/etc/ld.so.conf.d/app.conf", "/opt/app\n");
    (bundle, names.to_owned())
}

fn entries(listing: &str) -> BTreeSet<&str> {
    listing.lines().filter(|line| line.contains(" => ")).map(str::trim).collect()
}

fn every_format_is_read(libc: &Libc, libdir: &str) {
    Host::with_gpus(1).run(|sim| {
        for (format, magic) in
            [("old", "ld.so-1.7.0"), ("compat", "ld.so-1.7.0"), ("new", "glibc-ld.so")]
        {
            let (bundle, names) = image(sim, libc);
            let build = format!("ldconfig -c {format}; ldconfig -p");
            // With an odd number of entries, glibc 2.17 writes an old cache that it cannot read.
            if entries(&bundle.build_step(&build)).len() % 2 == 1 {
                Library::new("libeven.so", "").install(bundle.path("/opt/app/libeven.so"));
            }
            let before = bundle.build_step(&build);
            let after = bundle.output(Way::Hook, "ldconfig -p");
            assert!(entries(&before).is_subset(&entries(&after)), "{format}: {before}\n{after}");
            assert!(after.contains(&format!(" => {libdir}/libcuda.so.1\n")), "{format}: {after}");
            let file = String::from_utf8_lossy(&fs::read(bundle.path("/etc/ld.so.cache")).unwrap())
                .into_owned();
            assert!(
                file.starts_with(magic)
                    && file.contains("glibc-ld.so.cache1.1") == (format != "old")
            );

            // The default directories would hide a cache that the loader cannot search.
            let script = format!(
                "probe load {names} | xargs
                 LD_DEBUG=libs probe load libcuda.so.1 2>&1 | grep -A2 'find library=libcuda' | \
                 grep -o 'file=.*'
                 ldconfig; probe load libcuda.so.1 libcuda.so {names} | xargs"
            );
            let expected = format!(
                "{names}\nfile={libdir}/libcuda.so.1\nlibcuda 550.54.14 libcuda 550.54.14 {names}"
            );
            assert_eq!(bundle.output(Way::Shim, &script), expected, "{format}");
        }
    });
}

#[test]
fn this_machines_glibc_reads_every_format() {
    every_format_is_read(&Libc::Host, LIBDIR);
}

#[test]
fn glibc_2_17_reads_every_format() {
    let Some(prefix) = downloaded("glibc-2.17") else { return };
    every_format_is_read(&Libc::Sysroot(prefix), "/usr/lib64");
}

#[test]
fn glibc_2_28_reads_every_format() {
    let Some(prefix) = downloaded("glibc-2.28") else { return };
    every_format_is_read(&Libc::Sysroot(prefix), "/usr/lib64");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn hwcaps_entries_and_extensions_survive() {
    let Some(old) = downloaded("glibc-2.28") else { return };
    for (libc, subdirectory) in
        [(Libc::Host, "glibc-hwcaps/x86-64-v2"), (Libc::Sysroot(old), "tls")]
    {
        Host::with_gpus(1).run(|sim| {
            let (bundle, _) = image(sim, &libc);
            Library::new("liba.so.1", "tuned")
                .install(bundle.path(&format!("/opt/app/{subdirectory}/liba.so.1")));
            let before = bundle.build_step("ldconfig; ldconfig -p");
            assert!(before.contains("hwcap: "), "{before}");
            let after = bundle.output(Way::Shim, "ldconfig -p");
            // The last line names the generator, where the cache has that extension.
            assert!(before.lines().skip(1).all(|line| after.contains(line)), "{before}\n{after}");
            assert_eq!(bundle.output(Way::Shim, "probe load liba.so.1"), "tuned");
        });
    }
}

#[test]
fn an_image_without_a_cache_or_its_configuration_gets_them() {
    let Some(old) = downloaded("glibc-2.17") else { return };
    Host::with_gpus(1).run(|sim| {
        for libc in [Libc::Host, Libc::Sysroot(old)] {
            for damage in ["rm -r /etc/ld.so.*", "echo garbage >/etc/ld.so.cache", "rm -r /etc"] {
                let bundle = sim.bundle_with(libc.clone()).gpus("0");
                bundle.build_step(damage);
                let check = "probe load libcuda.so.1; ldconfig -p | grep -c 'libdl.so.2 '";
                let seen = bundle.output(Way::Shim, &format!("{check}; ldconfig; {check}"));
                assert_eq!(
                    seen, "libcuda 550.54.14\n1\nlibcuda 550.54.14\n1",
                    "{libc:?}: {damage}"
                );
            }
        }
    });
}

#[test]
fn libraries_that_were_added_without_ldconfig_are_found() {
    Host::with_gpus(1).run(|sim| {
        let (bundle, _) = image(sim, &Libc::Host);
        let install = |path: &str, soname, identity| {
            Library::new(soname, identity).install(bundle.path(path))
        };
        install("/opt/app/libgone.so.1", "libgone.so.1", "removed");
        bundle
            .build_step("ldconfig; rm /opt/app/libgone.so.1; touch -d 2020-01-01 /etc/ld.so.cache");
        install("/opt/app/libnew.so.2.9", "libnew.so.2", "older");
        install("/opt/app/libnew.so.2.10", "libnew.so.2", "newer");
        install("/usr/local/lib/liba.so.1", "liba.so.1", "from a later directory");
        install("/usr/local/lib/libgone.so.1", "libgone.so.1", "remaining");
        install("/opt/first/libz_.so", "libz_.so", "from an earlier directory");
        bundle.write("/etc/ld.so.conf.d/aaa.conf", "/opt/first/ # mine\r\n");

        let load = "probe load libnew.so.2 liba.so.1 libgone.so.1 libz_.so";
        let expected = "newer\nliba.so.1\nremaining\nfrom an earlier directory";
        assert_eq!(bundle.output(Way::Hook, load), expected);
        assert_eq!(
            bundle.output(Way::Plain, &format!("ldconfig; {load}")),
            expected,
            "what ldconfig gives"
        );
    });
}

#[test]
fn our_configuration_does_not_reorder_the_images_libraries() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("0");
        Library::new("libssl.so.3", "the system's")
            .install(bundle.path(&format!("{LIBDIR}/libssl.so.3")));
        Library::new("libssl.so.3", "the image's choice")
            .install(bundle.path("/usr/local/lib/libssl.so.3"));
        let seen =
            bundle.output(Way::Shim, "probe load libssl.so.3; ldconfig; probe load libssl.so.3");
        assert_eq!(seen, "the image's choice\nthe image's choice");
    });
}

#[test]
fn a_restart_leaves_the_image_as_the_first_start_did() {
    Host::with_gpus(1).run(|sim| {
        for libc in [Libc::Host, Libc::Musl] {
            let bundle = sim.bundle_with(libc).gpus("0").capabilities("all");
            let everything =
                "find /etc /usr -xdev | sort; find /etc -xdev -type f | sort | xargs md5sum";
            assert_eq!(bundle.output(Way::Shim, everything), bundle.output(Way::Shim, everything));
        }
    });
}

#[test]
fn musl_finds_the_driver_and_keeps_its_own_directories() {
    Host::with_gpus(1).run(|sim| {
        for (way, path_file, dir) in
            [(Way::Shim, None, "/usr/local/lib"), (Way::Hook, Some("/opt/a:/opt/b"), "/opt/b")]
        {
            let bundle = sim.bundle_with(Libc::Musl).gpus("0").capabilities("video");
            Library::new("libown.so", "its own").install(bundle.path(&format!("{dir}/libown.so")));
            Library::new("libcuda.so.1", "baked in")
                .install(bundle.path(&format!("{dir}/libcuda.so.1")));
            path_file.inspect(|text| bundle.write(&format!("/etc/ld-musl-{ARCH}.path"), text));
            let seen = bundle.output(
                way,
                "probe load libcuda.so.1 libnvidia-encode.so.1 libown.so; ls /usr/lib/libcuda.so",
            );
            assert_eq!(
                seen,
                "libcuda 550.54.14\nlibnvidia-encode 550.54.14\nits own\n/usr/lib/libcuda.so"
            );
        }
    });
}

#[test]
fn a_scan_that_stopped_at_its_limit_is_taken_up_again() {
    Host::with_gpus(1).run(|sim| {
        let bundle = sim.bundle().gpus("0");
        bundle.write("/etc/ld.so.conf", "/opt/many\n/opt/late\n");
        bundle.build_step("mkdir -p /opt/many /opt/late");
        let add = |name: &str| {
            sh(&format!(
                "gcc -shared -nostdlib -xc /dev/null -Wl,-soname,{name} -o {}",
                bundle.path(&format!("/opt/late/{name}")).display()
            ))
        };
        add("libearly.so.1");
        bundle.output(Way::Shim, "grep -q libearly /etc/ld.so.cache");
        add("liblate.so.1");
        let many = bundle.path("/opt/many");
        sh(&format!("cd {}; seq 100001 | xargs touch", many.display()));
        bundle.output(Way::Shim, "if grep -q liblate /etc/ld.so.cache; then exit 1; fi");
        sh(&format!("rm -r {}", many.display()));
        bundle.output(Way::Shim, "grep -q liblate /etc/ld.so.cache");
    });
}
