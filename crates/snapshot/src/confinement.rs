//! Keeping a process tree from the rest of its host. Landlock limits what it opens, seccomp takes away what
//! Landlock does not see, and with namespaces all else is mounted read-only, which also guards modes
//! and times.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, RulesetStatus, Scope, path_beneath_rules,
};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{AccessFlags, access};
use rustix::thread::{CapabilitiesSecureBits, CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};
use serde::{Deserialize, Serialize};

use crate::capture::PLAIN_DEVICES;

/// The first that limits `truncate`.
const LEAST: ABI = ABI::V3;
/// The first that limits signals.
const SCOPED: ABI = ABI::V6;
/// Linux counts a user's threads, and without a user namespace the owner's among them.
const THREADS: u64 = 16_384;
pub const SHARED_MEMORY: &str = "/dev/shm";
const SHARED_MEMORY_BYTES: u64 = 256 << 20;
const LOWEST_PRIORITY: i32 = 19;
const X32_CALL: i64 = 0x4000_0000;
/// Ways to the network, to the owner's other programs and keyrings, and deep into the kernel.
const REFUSED_CALLS: [i64; 26] = [
    libc::SYS_socket,
    // The socket of a direct path could be turned elsewhere.
    libc::SYS_connect,
    libc::SYS_bind,
    libc::SYS_listen,
    libc::SYS_io_uring_setup,
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_msgget,
    libc::SYS_msgsnd,
    libc::SYS_msgrcv,
    libc::SYS_msgctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_semctl,
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_mount_setattr,
    libc::SYS_open_tree,
];

/// Paths that are not there are passed over.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Confinement {
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    pub file_bytes: Option<u64>,
}

impl Confinement {
    /// Says what this host lacks for it.
    pub fn check_host(has_namespaces: bool) -> Result<(), &'static str> {
        let strict = || Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        if strict().handle_access(AccessFs::from_all(LEAST)).and_then(Ruleset::create).is_err() {
            Err("it needs Landlock as of Linux 6.2, turned on in the kernel's lsm= list")
        } else if !has_namespaces && strict().scope(Scope::from_all(SCOPED)).is_err() {
            Err("it needs user namespaces, or Landlock as of Linux 6.12")
        } else {
            Ok(())
        }
    }

    /// For good, and for the calling thread and what it starts.
    fn restrict_thread(&self) -> io::Result<()> {
        let restrict = || -> Result<_, RulesetError> {
            let all = AccessFs::from_all(SCOPED);
            let all_but_devices = all & !(AccessFs::MakeBlock | AccessFs::MakeChar);
            Ruleset::default()
                .handle_access(all)?
                .scope(Scope::from_all(SCOPED))?
                .create()?
                .add_rules(path_beneath_rules(&self.readable, AccessFs::from_read(SCOPED)))?
                .add_rules(path_beneath_rules(&self.writable, all_but_devices))?
                .add_rules(path_beneath_rules(PLAIN_DEVICES, all))?
                .restrict_self()
        };
        match restrict().map_err(io::Error::other)?.ruleset {
            RulesetStatus::NotEnforced => Err(Errno::ENOSYS.into()),
            _ => Ok(()),
        }
    }

    /// Does `work` with no more reach than the process tree has. It is for paths that the process tree chose, or
    /// could have turned into links.
    pub fn enclose<T: Send>(this: Option<&Self>, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        let Some(this) = this else { return Ok(work()) };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .spawn_scoped(scope, || this.restrict_thread().map(|()| work()))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// In the reaper, whose children inherit all this.
    pub(crate) fn prepare(&mut self, has_namespaces: bool) -> io::Result<()> {
        if has_namespaces {
            self.mount_read_only()?;
            self.mount_shared_memory()?;
        }
        let limits = [
            (Resource::RLIMIT_CORE, Some(0)),
            (Resource::RLIMIT_NPROC, Some(THREADS)),
            (Resource::RLIMIT_FSIZE, self.file_bytes),
        ];
        for (resource, most) in limits {
            let (soft, hard) = getrlimit(resource)?;
            most.map_or(Ok(()), |most| setrlimit(resource, soft.min(most), hard.min(most)))?;
        }
        rustix::process::setpriority_process(None, LOWEST_PRIORITY)?;
        // When memory runs out, the owner's programs stay.
        std::fs::write("/proc/self/oom_score_adj", "1000")?;
        refuse_calls().map_err(io::Error::other)
    }

    /// In the first process, before anything of the job is in it.
    pub(crate) fn enter(&self) -> io::Result<()> {
        self.restrict_thread()?;
        // Root's `exec` would count as a gain of privileges, and turn address randomisation on again.
        // Other users may not set this, and have no need to.
        let _ = rustix::thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_ROOT);
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        Ok(rustix::thread::set_capabilities(None, sets)?)
    }

    /// POSIX semaphores are files there. The host's stay out of sight.
    fn mount_shared_memory(&mut self) -> io::Result<()> {
        let is_hidden = |path: &PathBuf| path.starts_with(SHARED_MEMORY);
        if Path::new(SHARED_MEMORY).is_dir()
            && !self.readable.iter().chain(&self.writable).any(is_hidden)
        {
            let (flags, size) =
                (MsFlags::MS_NOSUID | MsFlags::MS_NODEV, format!("size={SHARED_MEMORY_BYTES}"));
            mount(Some("tmpfs"), SHARED_MEMORY, Some("tmpfs"), flags, Some(&size[..]))?;
            self.writable.push(SHARED_MEMORY.into());
        }
        Ok(())
    }

    fn mount_read_only(&self) -> io::Result<()> {
        let is_writable = |path: &&PathBuf| access(*path, AccessFlags::W_OK).is_ok();
        let writable = Vec::from_iter(self.writable.iter().filter(is_writable));
        let flags = MsFlags::MS_BIND | MsFlags::MS_REC;
        for path in &writable {
            mount(Some(*path), *path, None::<&str>, flags, None::<&str>)?;
        }
        set_mount("/".as_ref(), libc::AT_RECURSIVE, [libc::MOUNT_ATTR_RDONLY, 0])?;
        let mut spared = writable.into_iter().map(PathBuf::as_path).chain([Path::new("/proc")]);
        spared.try_for_each(|path| set_mount(path, 0, [0, libc::MOUNT_ATTR_RDONLY]))
    }
}

fn set_mount(path: &Path, flags: i32, [attr_set, attr_clr]: [u64; 2]) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let change = libc::mount_attr { attr_set, attr_clr, propagation: 0, userns_fd: 0 };
    let size = size_of_val(&change);
    // SAFETY: the path ends in a zero, and the structure is as long as is said.
    let outcome = unsafe {
        libc::syscall(libc::SYS_mount_setattr, libc::AT_FDCWD, path.as_ptr(), flags, &change, size)
    };
    Ok(Errno::result(outcome).map(drop)?)
}

fn refuse_calls() -> Result<(), seccompiler::Error> {
    const SOCKET_KIND: u64 = 0xf;
    let has_bits = |argument, mask, bits| {
        let masked = SeccompCmpOp::MaskedEq(mask);
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            masked,
            bits,
        )?])
    };
    let is_of_kind = |kind: i32| has_bits(1, SOCKET_KIND, kind as u64);
    // Such a pair can still send to any name.
    let datagrams =
        (libc::SYS_socketpair, vec![is_of_kind(libc::SOCK_DGRAM)?, is_of_kind(libc::SOCK_RAW)?]);
    let mut refused = Vec::from_iter(REFUSED_CALLS.map(|call| (call, Vec::new())));
    refused.push(datagrams);
    // With this flag, a send connects.
    for (call, flags) in [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)] {
        let connects = libc::MSG_FASTOPEN as u64;
        refused.push((call, vec![has_bits(flags, connects, connects)?]));
    }
    // The owner chooses the cores. Runtimes that bind their threads must not take that for an error.
    for (calls, errno) in
        [(refused, libc::EPERM), (vec![(libc::SYS_sched_setaffinity, Vec::new())], 0)]
    {
        let both = calls
            .into_iter()
            .flat_map(|(call, rules)| [(call | X32_CALL, rules.clone()), (call, rules)]);
        let filter = SeccompFilter::new(
            BTreeMap::from_iter(both),
            SeccompAction::Allow,
            SeccompAction::Errno(errno as u32),
            TargetArch::x86_64,
        )?;
        seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?;
    }
    Ok(())
}
