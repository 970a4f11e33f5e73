//! Whether `rungpuctl run` is confined here, and whether the fence is as the config says.

use std::path::Path;
use std::time::Duration;

use rungpu_runtime::config::{self, Config};
use rungpu_runtime::driver::Host;
use rungpu_runtime::fence::{self, Openings, Question};
use rungpu_runtime::gpu::Device;

use super::checks::edit;
use super::findings::Check;
use crate::fence::{Obstacle, unfenced};

const UNIT: &str = "/usr/lib/systemd/system/rungpu-fence.socket";

pub fn check(mut check: Check, config: &Config, hosts: &[Host]) {
    let wants_fence = config.allocator.fence;
    if config.allocator.scheduler.is_some() {
        return check.ok("the scheduler keeps jobs to their GPUs");
    }
    if let Some(obstacle) = Obstacle::here(config) {
        let reason = obstacle.reason();
        let is_stopped = obstacle == Obstacle::NoSocket && Path::new(UNIT).exists();
        let fix = match obstacle {
            Obstacle::NoSocket if is_stopped => "systemctl start rungpu-fence.socket",
            Obstacle::NoSocket => "apt install ./rungpu_*.deb",
            Obstacle::SharedNodes | Obstacle::NoSystemd | Obstacle::CgroupV1 => {
                &edit(Path::new(config::SYSTEM_PATH))
            }
        };
        let unconfined = format!("`rungpuctl run` only sets variables, because {reason}");
        if wants_fence {
            check.error(
                format!("the config has fence = true, which cannot work because {reason}"),
                fix,
            );
        } else if is_stopped {
            check.warning(&unconfined, fix);
        }
        return check.ok(unconfined);
    }
    if let Err(error) = fence::ask::<()>(&Question::Hello, Duration::ZERO) {
        return check.error(error, "systemctl restart rungpu-fence.socket");
    }
    match (wants_fence, Openings::read().is_fence_up) {
        (true, true) => check.ok(what_is_fenced(config, hosts)),
        (false, false) => check.ok("`rungpuctl run` is confined, and logins can open any GPU"),
        (true, false) => check
            .error("the config has fence = true, but the fence is not up", "sudo rungpuctl warm"),
        (false, true) => check
            .warning("the fence is still up, though the config has none", "sudo rungpuctl warm"),
    }
}

fn what_is_fenced(config: &Config, hosts: &[Host]) -> String {
    let fenced = "`rungpuctl run` is confined, and logins need a lease for a GPU";
    let open = hosts.iter().flat_map(|host| host.present(&unfenced(host, config)));
    match Device::list(&Vec::from_iter(open)).as_str() {
        "" => fenced.into(),
        list => format!("{fenced} other than {list} (outside the pool, or with a display)"),
    }
}
