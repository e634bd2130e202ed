//! The limits that components agree on. `docs/limits.md` lists them for users.

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Messages are cut at multiples of this, so that a replay cuts them the same way.
pub const FRAGMENT_BYTES: usize = 64 * KIB;

/// Messages up to this size share a header in a run, and their hashes are worked out again from it.
pub const BUNDLED_BYTES: usize = u8::MAX as usize;

/// A run is closed at this size, so that the next hop can start on a large message.
pub const RUN_BYTES: usize = 256 * KIB;

/// The encoded part of a frame. Twice what Linux allows for a command line and environment.
pub const BODY_BYTES: usize = 16 * MIB;

/// The raw part of a frame: a run, or a chunk of an image.
pub const PAYLOAD_BYTES: usize = 2 * MIB;

/// What a channel may send to its reader before it is given credit.
pub const WINDOW_BYTES: u64 = 4 * MIB as u64;

/// What a rank holds for an unmatched message beside its payload. It counts against the log's quota.
pub const ENVELOPE_BYTES: u64 = 384;

/// Of a job, with all that it has ever spawned.
pub const RANKS: u32 = 16_384;

/// The spawned ranks that a private cluster runs at one time, though they have no slots.
pub const RANKS_BEYOND_SLOTS: u32 = 1024;

/// The programs, arguments and variables of one spawn. They have to fit in a fragment.
pub const SPAWN_BYTES: usize = 60_000;

/// The shared windows of which one rank is the first, at one time.
pub const WINDOW_AREA_BYTES: u64 = 1 << 44;

/// The direct paths of one rank. A stencil in three dimensions has 26 neighbours.
pub const PATHS: usize = 32;

/// Of the peers that a rank reaches through their channels, its status names so many.
pub const LISTED_PEERS: usize = 64;

/// Jobs that wait or run at one time.
pub const OPEN_JOBS: usize = 20_000;

/// The size of a rank's log at which senders must wait for their receives.
pub const DEFAULT_LOG_QUOTA_BYTES: u64 = 1 << 30;

/// Below this, a few fragments in flight would keep a rank checkpointing without end.
pub const MIN_LOG_QUOTA_BYTES: u64 = 4 * MIB as u64;

/// How long a rank is taken to run between faults, until the cluster has seen for itself.
pub const PRESUMED_LIFE_MS: u64 = 3_600_000;

pub const CHANNEL_COPIES: u32 = 3;

/// The highest number of a task in an array.
pub const LAST_TASK: u32 = 4_000_000;

/// As many as a spreadsheet has columns.
pub const SWEEP_KEYS: usize = 16_384;

/// The values of a sweep, all together.
pub const SWEEP_BYTES: usize = 8 * MIB;

pub const DEPENDENCIES: usize = 10_000;

pub const SCRIPT_BYTES: usize = 4 * MIB;

/// Standard input of a run inside a script.
pub const STEP_INPUT_BYTES: usize = 8 * MIB;

/// Output that is held back from a pipe or a script. Beyond this, it passes with no savepoint.
pub const HELD_OUTPUT_BYTES: u64 = 256 * MIB as u64;

/// What is sent with a job, or comes back from one rank. Its list has to fit in a frame.
pub const STAGED_FILES: usize = 20_000;
pub const STAGED_BYTES: u64 = 16 << 30;

/// Of a name, an account or a label.
pub const NAME_BYTES: usize = 1024;

/// Tokens and keys together. Their list has to fit in a frame.
pub const TOKENS_AND_KEYS: usize = 50_000;
pub const USER_NAME_BYTES: usize = 64;

/// That one job may plan, and may have injected.
pub const FAULTS: usize = 10_000;

/// Within the 30 s that the shortest notices of spot instances and schedulers give.
pub const DRAIN_MS: u64 = 25_000;

/// Of one name, on an executor or in a job's set.
pub const DEVICES: u32 = 1024;
/// That one job is sent.
pub const SIGNALS: usize = 1024;
/// The time between SIGTERM and SIGKILL, as under Slurm.
pub const DEFAULT_GRACE_MS: u64 = 30_000;
