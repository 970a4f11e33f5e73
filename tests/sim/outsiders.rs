//! Processes that the simulated driver lists on its GPUs.

use std::io::Write;

use super::{Sim, sh, write};

impl Sim {
    /// Has the driver list a process on the GPU or MIG device with this UUID. `kinds` has a letter for
    /// each thing that it does: `c` computes, `g` draws and `m` is a client of MPS.
    pub fn list_process(&self, uuid: &str, pid: u32, mebibytes: u32, kinds: &str) {
        std::fs::create_dir_all("/run/sim/processes").unwrap();
        let path = format!("/run/sim/processes/{uuid}");
        let mut file = std::fs::File::options().append(true).create(true).open(path).unwrap();
        writeln!(file, "{pid} {mebibytes} {kinds}").unwrap();
        self.forget_readings();
    }

    /// Has a process compute with 20 GiB.
    pub fn occupy(&self, gpu: usize, pid: u32) {
        self.list_process(self.uuid(gpu), pid, 20480, "c");
    }

    pub fn vacate(&self, gpu: usize) {
        write(format!("/run/sim/processes/{}", self.uuid(gpu)), "");
    }

    /// Saves waiting for the second in which starts share the driver's answer.
    pub fn forget_readings(&self) {
        sh("rm -f /run/rungpu/readings /run/user/*/rungpu/readings");
    }
}
