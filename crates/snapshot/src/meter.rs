//! What a process tree uses of the processor and of memory.

use cmde_protocol::job::Usage;
use nix::unistd::Pid;

use crate::{ProcessTree, procfs};

/// Linux counts time in `/proc` in hundredths of a second, whatever its own tick.
const TICK_MS: u64 = 10;

fn sum_of_kib(pid: Pid, file: &str, keys: [&str; 3]) -> Option<u64> {
    let text = procfs::text(pid, file).ok()?;
    let kib = |key| procfs::value(&text, key)?.strip_suffix(" kB")?.parse::<u64>().ok();
    keys.into_iter().map(kib).sum::<Option<u64>>().map(|kib| kib * 1024)
}

/// Its own time, and that of the children that it has reaped.
pub(crate) fn cpu_ms(pid: Pid) -> Option<u64> {
    let stat = procfs::text(pid, "stat").ok()?;
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(4);
    times.map(|ticks| ticks.parse::<u64>().ok().map(|ticks| ticks * TICK_MS)).sum()
}

impl ProcessTree {
    /// Memory is what no file stands behind. Pages that its processes share count once.
    pub fn usage(&self) -> Usage {
        if self.has_ended() {
            return self.last_usage;
        }
        let all = Vec::from_iter([self.reaper].into_iter().chain(self.descendants()));
        let memory = |&pid: &Pid| {
            // This one walks the page tables, so one process alone is spared it.
            let share = || sum_of_kib(pid, "smaps_rollup", ["Pss_Anon", "Pss_Shmem", "SwapPss"]);
            let whole = || sum_of_kib(pid, "status", ["RssAnon", "RssShmem", "VmSwap"]);
            (all.len() > 2).then(share).flatten().or_else(whole)
        };
        let memory_bytes = all[1..].iter().filter_map(memory).sum();
        let cpu_ms = all.iter().copied().filter_map(cpu_ms).sum::<u64>();
        let cpu_ms = cpu_ms.saturating_sub(self.earlier_cpu_ms);
        Usage { cpu_ms, memory_bytes, peak_bytes: memory_bytes }
    }
}
