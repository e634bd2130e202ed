//! Telling the kernel what it knew of a process and its threads.

use super::injector::SyscallInjector;
use crate::description::{Program, TIMER_IDS, Thread, signal_number};
use crate::extended_state::{ASK_PERMISSION, TILES};
use crate::tracee::Tracee;
use crate::{Context, Error, ProcessTree, limits, unsupported};

/// The limits that shape what a process can do with its memory and files. Others are the host's.
pub const KEPT_LIMITS: [u32; 6] = [
    libc::RLIMIT_STACK,
    libc::RLIMIT_NOFILE,
    libc::RLIMIT_CORE,
    libc::RLIMIT_FSIZE,
    libc::RLIMIT_DATA,
    libc::RLIMIT_AS,
];

/// A periodic timer shows no time left until its last expiry has been taken.
pub fn rearmed(times @ [seconds, fraction, ..]: [u64; 4]) -> [u64; 4] {
    if times[2..] == [0, 0] { [seconds, fraction, seconds, fraction] } else { times }
}

impl SyscallInjector {
    /// Returns each thread with the id that it has now.
    pub fn start_threads(
        &self,
        tree: &mut ProcessTree,
        program: &Program,
    ) -> Result<Vec<(Tracee, i32)>, Error> {
        const FLAGS: i32 = libc::CLONE_VM
            | libc::CLONE_FS
            | libc::CLONE_FILES
            | libc::CLONE_SIGHAND
            | libc::CLONE_THREAD
            | libc::CLONE_SYSVSEM;
        if program.gains_no_privileges {
            let arguments = [libc::PR_SET_NO_NEW_PRIVS as u64, 1];
            self.call(tree, "giving up privileges", libc::SYS_prctl, &arguments)?;
        }
        if program.threads.iter().any(|thread| thread.extended_state.may_use_tiles()) {
            let arguments = [ASK_PERMISSION, TILES.into()];
            self.call(tree, "asking for AMX, as it had", libc::SYS_arch_prctl, &arguments)?;
        }
        let mut threads = vec![(self.tracee, self.id)];
        for thread in program.threads.iter().skip(1) {
            tree.wish_for_id(thread.id).doing("starting a thread")?;
            threads.push(self.tracee.clone_with(tree, "starting a thread", FLAGS)?);
        }
        Ok(threads)
    }

    pub fn set_state(
        &self,
        tree: &mut ProcessTree,
        program: &Program,
        threads: &[(Tracee, i32)],
    ) -> Result<(), Error> {
        self.enter(tree, &program.directory)?;
        self.call(tree, "setting the umask", libc::SYS_umask, &[program.umask.into()])?;
        let options = [
            (libc::PR_SET_PDEATHSIG, program.parent_death_signal),
            (libc::PR_SET_CHILD_SUBREAPER, program.adopts_orphans.into()),
        ];
        for (option, value) in options {
            self.call(tree, "setting an option", libc::SYS_prctl, &[option as u64, value as u64])?;
        }
        // The first drops the signals of children that have just been made to exit.
        for (signal, action) in [(libc::SIGCHLD, [0; 4])].iter().chain(&program.signal_actions) {
            let arguments = [*signal as u64, self.stage_words(action)?, 0, 8];
            self.call(tree, "setting a signal's action", libc::SYS_rt_sigaction, &arguments)?;
        }
        for info in &program.pending_signals {
            let arguments = [self.id as u64, signal_number(info) as u64, self.stage_words(info)?];
            self.call(tree, "queuing a signal", libc::SYS_rt_sigqueueinfo, &arguments)?;
        }
        for (&(tracee, id), thread) in threads.iter().zip(&program.threads) {
            self.register_thread(tree, tracee, id, thread)?;
        }
        self.set_timers(tree, program, threads)?;
        let all = (0..).zip(&program.limits);
        for (resource, &limit) in all.filter(|(resource, _)| KEPT_LIMITS.contains(resource)) {
            limits::set_soft(self.tracee.tid, resource, limit).doing("setting a limit")?;
        }
        Ok(())
    }

    /// Tells the kernel what libc told it when the thread first started.
    fn register_thread(
        &self,
        tree: &mut ProcessTree,
        tracee: Tracee,
        id: i32,
        thread: &Thread,
    ) -> Result<(), Error> {
        let mut call =
            |number, arguments: &[u64]| tracee.call(tree, "setting a thread up", number, arguments);
        call(libc::SYS_prctl, &[libc::PR_SET_NAME as u64, self.stage_text(&thread.name)?])?;
        let [base, flags, size] = thread.signal_stack;
        if size != 0 {
            let flags = u64::from(flags as u32 & !(libc::SS_ONSTACK as u32));
            call(libc::SYS_sigaltstack, &[self.stage_words(&[base, flags, size])?])?;
        }
        call(libc::SYS_set_tid_address, &[thread.tid_address])?;
        if thread.robust_list[0] != 0 {
            call(libc::SYS_set_robust_list, &thread.robust_list)?;
        }
        let [address, len, signature] = thread.rseq;
        if address != 0 {
            call(libc::SYS_rseq, &[address, len, 0, signature])?;
        }
        for info in &thread.pending_signals {
            let (signal, info) = (signal_number(info) as u64, self.stage_words(info)?);
            call(libc::SYS_rt_tgsigqueueinfo, &[self.id as u64, id as u64, signal, info])?;
        }
        Ok(())
    }

    fn set_timers(
        &self,
        tree: &mut ProcessTree,
        program: &Program,
        threads: &[(Tracee, i32)],
    ) -> Result<(), Error> {
        const ACTION: &str = "setting a timer";
        for (which, &times) in (0..).zip(&program.interval_timers) {
            let times = if which == libc::ITIMER_REAL { rearmed(times) } else { times };
            let arguments = [which as u64, self.stage_words(&times)?];
            self.call(tree, ACTION, libc::SYS_setitimer, &arguments)?;
        }
        for timer in &program.timers {
            // A timer of a thread's own processor time is that of the thread that makes it.
            let Some(&(tracee, id)) = threads.get(timer.thread) else {
                return unsupported("a timer belongs to no thread");
            };
            loop {
                // A `sigevent`, and room for the id.
                let manner = timer.signal as u32 as u64 | (timer.notify as u64) << 32;
                let event =
                    self.stage_words(&[timer.value, manner, id as u64, 0, 0, 0, 0, 0, 0])?;
                let arguments = [timer.clock as u64, event, event + 64];
                tracee.call(tree, ACTION, libc::SYS_timer_create, &arguments)?;
                match self.tracee.read::<i32>(event + 64)? {
                    made if made == timer.id => break,
                    made if made < timer.id.min(TIMER_IDS) => {
                        self.call(tree, ACTION, libc::SYS_timer_delete, &[made as u64])?
                    }
                    _ => {
                        return unsupported("this kernel does not give its timers their ids again");
                    }
                };
            }
            let arguments = [timer.id as u64, 0, self.stage_words(&timer.times)?];
            self.call(tree, ACTION, libc::SYS_timer_settime, &arguments)?;
        }
        Ok(())
    }
}
