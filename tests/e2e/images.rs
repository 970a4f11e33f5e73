//! Images of every shape.

use serde_json::json;

use crate::sim::{Bundle, Host, LIBDIR, Libc, Library, Way, command, downloaded, run, sh, write};

const LOAD: &str = "probe load libcuda.so.1";
const LOADED: &str = "libcuda 550.54.14";

#[test]
fn the_libraries_go_where_the_images_own_libc_is() {
    let Some(red_hat) = downloaded("glibc-2.28") else { return };
    Host::with_gpus(1).run(|sim| {
        let unmerged = format!("rm /lib; mkdir /lib; mv {LIBDIR} /lib; ldconfig");
        let moved =
            format!("mkdir -p /opt; mv {LIBDIR} /opt/libs; ln -s /opt/libs {LIBDIR}; ldconfig");
        let arch = "mv /usr/lib64/* /usr/lib; rmdir /usr/lib64; ln -s lib /usr/lib64; ldconfig";
        for (libc, change, libdir) in [
            (Libc::Host, unmerged.as_str(), &LIBDIR[4..]),
            (Libc::Host, &moved, "/opt/libs"),
            (Libc::Sysroot(red_hat.clone()), "true", "/usr/lib64"),
            (Libc::Sysroot(red_hat.clone()), arch, "/usr/lib"),
        ] {
            for way in Way::BOTH {
                let bundle = sim.bundle_with(libc.clone()).gpus("0");
                bundle.build_step(change);
                let script = format!(
                    "{LOAD}; rm /etc/ld.so.cache; {LOAD}; test -s {libdir}/libcuda.so.550.54.14"
                );
                assert_eq!(bundle.output(way, &script), [LOADED; 2].join("\n"), "{change}");
            }
        }
    });
}

#[test]
fn an_image_of_one_static_file_starts() {
    Host::with_gpus(1).run(|sim| {
        for way in Way::ALL {
            let bundle = sim.bundle_with(Libc::None).gpus("0").capabilities("all");
            sh(&format!("cd {}/bin; mv busybox sh; rm gpus probe", bundle.rootfs.display()));
            let script = "test -s /usr/lib64/libcuda.so.1; test -s /usr/bin/nvidia-smi; echo \
                          /dev/nvidia[0-9]";
            assert_eq!(bundle.output(way, script), "/dev/nvidia0", "{way:?}");
        }
    });
}

/// Asserts that the driver works and that no directory of the root can be written.
fn works_and_is_read_only(bundle: &Bundle, way: Way) {
    let script = format!(
        "{LOAD}; nvidia-smi | wc -l; ls /etc/vulkan/icd.d; ldconfig -p | grep -c \
         'libnvidia-ml.so.1 '; cat /etc/hostname
         for dir in / /etc /usr/bin /usr/lib {LIBDIR} /usr/lib/rungpu /etc/nvidia/*; do
             if touch $dir/new 2>/dev/null; then echo $dir is writable; fi
         done"
    );
    write("/run/hostname", "the user's mount\n");
    let bundle =
        bundle.clone().gpus("0").capabilities("all").bind("/run/hostname", "/etc/hostname");
    let expected = format!("{LOADED}\n2\nnvidia_icd.json\n1\nthe user's mount");
    assert_eq!(bundle.output(way, &script), expected, "{way:?}");
}

#[test]
fn a_root_that_is_read_only_by_flag() {
    Host::with_gpus(1).run(|sim| {
        for way in Way::ALL {
            works_and_is_read_only(
                &sim.bundle().edit(|spec| spec["root"]["readonly"] = true.into()),
                way,
            );
        }
    });
}

/// Mounts the root read-only on the host, once the runtime's own mount points are in it.
fn freeze(bundle: &Bundle) -> impl Fn() -> String + use<> {
    let root = bundle.rootfs.display().to_string();
    sh(&format!("cd {root}; mkdir -p dev proc sys; mount --bind -o ro . ."));
    move || sh(&format!("find {root} -printf '%p %s %C@\\n' | sort"))
}

#[test]
fn a_root_that_is_read_only_in_fact() {
    Host::with_gpus(1).run(|sim| {
        for way in Way::ALL {
            let bundle = sim.bundle();
            bundle.write("/etc/hostname", "");
            let contents = freeze(&bundle);
            let before = contents();
            works_and_is_read_only(&bundle, way);
            assert_eq!(contents(), before);
        }
        let bare = sim.bundle_with(Libc::None).gpus("0");
        let _ = freeze(&bare);
        assert_eq!(bare.output(Way::Shim, "gpus; test -s /dev/.rungpu/libcuda.so.1"), "0");
    });
}

#[test]
fn an_ordinary_user_can_use_it_all_whatever_the_engines_umask() {
    Host::with_gpus(1).run(|sim| {
        let as_user = |spec: &mut serde_json::Value| {
            spec["process"]["user"] = json!({"uid": 1000, "gid": 1000})
        };
        write("/run/strict", "umask 077; exec \"$@\"");
        let script = format!(
            "{LOAD}; nvidia-smi | wc -l; ldconfig -p | grep -c 'libnvidia-ml.so.1 '; cat \
             /etc/vulkan/icd.d/* >/dev/null"
        );
        for way in Way::BOTH {
            let bundle = sim.bundle().gpus("0").capabilities("all").wrapped("sh /run/strict");
            let bundle = bundle.edit(as_user);
            assert_eq!(bundle.output(way, &script), format!("{LOADED}\n2\n1"));
        }
        let drawing = sim.bundle().gpus("0").capabilities("graphics").edit(as_user);
        assert_eq!(drawing.output(Way::Shim, "probe open /dev/dri/renderD128"), "allowed");
    });
}

#[test]
fn the_hosts_driver_wins_over_one_that_is_baked_in() {
    Host::with_gpus(1).run(|sim| {
        for (dir, file) in [
            (LIBDIR, "libcuda.so.999.1"),
            (LIBDIR, "libcuda.so.1"),
            (LIBDIR, "libcuda.so.550.54.14"),
            ("/usr/local/lib", "libcuda.so.999.1"),
            ("/opt/first", "libcuda.so.1"),
        ] {
            for way in Way::BOTH {
                let bundle = sim.bundle().gpus("0");
                Library::new("libcuda.so.1", "baked in")
                    .install(bundle.path(&format!("{dir}/{file}")));
                bundle.write("/etc/ld.so.conf", "/opt/first\ninclude /etc/ld.so.conf.d/*.conf\n");
                bundle.link("/usr/bin/nvidia-smi", "/etc/alternatives/nvidia-smi");
                assert_eq!(bundle.build_step(&format!("ldconfig; {LOAD}")), "baked in");
                let seen = bundle.output(
                    way,
                    &format!(
                        "{LOAD} libcuda.so; ldconfig; {LOAD} libcuda.so; nvidia-smi >/dev/null"
                    ),
                );
                assert_eq!(seen, [LOADED; 4].join("\n"), "{dir}/{file}");
            }
        }
    });
}

#[test]
fn what_docker_commit_leaves_does_no_harm() {
    Host::with_gpus(1).run(|sim| {
        for version in ["418.56", "999.1"] {
            let bundle = sim.bundle().gpus("0");
            bundle.write(&format!("{LIBDIR}/libcuda.so.{version}"), "");
            bundle.link(&format!("{LIBDIR}/libcuda.so.1"), format!("libcuda.so.{version}"));
            bundle.write("/usr/bin/nvidia-smi", "");
            // A copy of a running container even has what was on our own mounts.
            bundle.write("/usr/lib/rungpu/.served", "");
            let seen = bundle.output(
                Way::Hook,
                &format!("{LOAD}; ldconfig 2>/dev/null; {LOAD}; nvidia-smi | wc -l"),
            );
            assert_eq!(seen, format!("{LOADED}\n{LOADED}\n2"));
        }
    });
}

#[test]
fn a_restart_follows_the_hosts_driver_up_and_down() {
    Host::with_gpus(1).run(|sim| {
        let bundles = [Libc::Host, Libc::Musl]
            .map(|libc| sim.bundle_with(libc).gpus("0").capabilities("all"));
        for version in ["550.54.14", "570.86.10", "535.54.03"] {
            sim.replace_driver_files(version);
            sim.change(|host| host.version = Some(version));
            let load = format!("{LOAD} libGLX_nvidia.so.0 | xargs");
            let expected = format!("libcuda {version} libGLX_nvidia {version}");
            assert_eq!(bundles[1].output(Way::Hook, &load), expected);
            let script =
                format!("{load}; ldconfig -p | grep -c glcore.so.5; ldconfig 2>/dev/null; {load}");
            assert_eq!(bundles[0].output(Way::Shim, &script), format!("{expected}\n1\n{expected}"));
        }
    });
}

#[test]
fn the_users_own_mounts_win() {
    Host::with_gpus(1).run(|sim| {
        Library::new("libcuda.so.1", "the user's").install("/run/mine/libcuda");
        write("/run/mine/smi", "the user's\n");
        for way in Way::BOTH {
            let bundle = sim.bundle().gpus("0").bind("/run/mine/smi", "/usr/bin/nvidia-smi");
            let bundle = bundle.bind("/run/mine/libcuda", &format!("{LIBDIR}/libcuda.so.1"));
            assert_eq!(
                bundle.output(way, &format!("{LOAD}; cat /usr/bin/nvidia-smi")),
                "the user's\nthe user's"
            );
        }
    });
}

#[test]
fn nothing_is_put_beneath_a_directory_that_the_user_bound_in() {
    Host::with_gpus(1).run(|sim| {
        for dir in [LIBDIR, "/usr", "/usr/bin", "/etc", "/dev"] {
            for way in Way::BOTH {
                let bundle = sim.bundle().gpus("0").capabilities("all");
                let source = if dir == "/dev" {
                    dir.into()
                } else {
                    format!("{}/volume", bundle.dir.display())
                };
                if dir != "/dev" {
                    sh(&format!("cp -a {} {source}", bundle.path(dir).display()));
                }
                let contents = format!("find {source} -xdev ! -path '/dev/char*' | sort");
                let before = sh(&contents);
                let script = format!(
                    "{LOAD} libGLX_nvidia.so.0; cut -d' ' -f5 /proc/self/mountinfo | grep -c \
                     '^{dir}/.*nvidia' || true"
                );
                let seen = bundle.bind(&source, dir).output(way, &script);
                assert_eq!(seen, format!("{LOADED}\nlibGLX_nvidia 550.54.14\n0"), "{dir} {way:?}");
                assert_eq!(sh(&contents), before);
            }
        }
    });
}

#[test]
fn huge_and_lying_files_cost_little() {
    Host::with_gpus(1).run(|sim| {
        let start = |build: &dyn Fn(&Bundle)| {
            let bundle = sim.bundle().gpus("0");
            build(&bundle);
            let container = bundle.create(Way::ByHand, LOAD).unwrap();
            write("/run/state", container.state().to_string());
            let hook = format!("prlimit --data={} rungpu-hook prestart </run/state", 60 << 20);
            let outcome = run(command("sh -c").arg(hook));
            outcome
                .ok
                .then(|| {
                    run(&mut container.call("start")).success();
                    container.finish().stdout
                })
                .ok_or(outcome)
        };
        let huge = |path: &'static str| {
            move |bundle: &Bundle| {
                drop(
                    bundle
                        .build_step(&format!("mkdir -p $(dirname {path}); truncate -s 8G {path}")),
                )
            }
        };
        start(&huge("/etc/ld.so.cache"))
            .unwrap_err()
            .refusal(&["/etc/ld.so.cache: it has 8589934592 bytes, and the limit is"]);
        for path in [
            "/etc/ld.so.conf",
            "/etc/ld.so.conf.d/a.conf",
            "/usr/local/lib/libbig.so",
            "/usr/local/cuda/compat/libcuda.so.999.1",
        ] {
            assert_eq!(start(&huge(path)).unwrap(), LOADED, "{path}");
        }
        let claiming = |count: u32| {
            [b"glibc-ld.so.cache1.1", &count.to_ne_bytes()[..], &vec![0; 11 << 20]].concat()
        };
        let hostile: [&dyn Fn(&Bundle); 5] = [
            &|bundle| bundle.write("/etc/ld.so.cache", claiming(u32::MAX)),
            &|bundle| bundle.write("/etc/ld.so.cache", claiming(150_000)),
            &|bundle| {
                (0..300).for_each(|n| {
                    bundle.write(
                        &format!("/etc/ld.so.conf.d/{n}.conf"),
                        "include *.conf ../*/*\n/usr/./lib\n".repeat(999),
                    )
                })
            },
            &|bundle| {
                (0..120_000).for_each(|n| {
                    std::fs::write(bundle.path(&format!("/usr/bin/lib{n:0200}.so")), "").unwrap()
                })
            },
            &|bundle| {
                // Each of these names takes the kernel 39 links of 2,000 steps to resolve.
                (0..38).for_each(|n| {
                    bundle.link(&format!("/l{n}"), format!("{}l{}", "./".repeat(2000), n + 1))
                });
                (0..5000).for_each(|n| bundle.link(&format!("/usr/bin/lib{n}.so"), "/l0"));
            },
        ];
        for build in hostile {
            let with_conf = |bundle: &Bundle| {
                bundle.write("/etc/ld.so.conf.d/bin.conf", "/usr/bin\n");
                build(bundle);
            };
            assert_eq!(start(&with_conf).unwrap(), LOADED);
        }
    });
}
