//! A thread's floating-point and vector registers. Each kind of processor lays them out in its own
//! way, so an image keeps them by component.

use std::arch::x86_64::__cpuid_count;
use std::ops::Range;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::{Error, unsupported};

/// x87 and SSE, which are the same everywhere. What follows in the first 512 bytes is the kernel's.
const LEGACY_BYTES: usize = 416;
const MXCSR_MASK: Range<usize> = 28..32;
const IN_USE: Range<usize> = 512..520;
/// Protection keys, which the kernel sets whether or not a program uses them.
const KEYS: u32 = 9;

/// Where this processor keeps each component. Asking is slow in a virtual machine.
static PLACES: LazyLock<Vec<Range<usize>>> = LazyLock::new(|| {
    let place = |component| {
        let leaf = __cpuid_count(0xd, component);
        leaf.ebx as usize..(leaf.ebx + leaf.eax) as usize
    };
    (0..32).map(place).collect()
});

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExtendedState {
    pub legacy: Vec<u8>,
    /// Those that are in use, by their numbers.
    pub components: Vec<(u32, Vec<u8>)>,
}

impl ExtendedState {
    /// From what ptrace gives.
    pub fn parse(state: &[u8]) -> Self {
        let in_use: u64 = bytemuck::pod_read_unaligned(&state[IN_USE]);
        let numbers = (2..32).filter(|number| in_use >> number & 1 == 1);
        let part =
            |number: u32| Some((number, state.get(PLACES[number as usize].clone())?.to_vec()));
        let components = numbers.filter_map(part).collect();
        Self { legacy: state[..LEGACY_BYTES].into(), components }
    }

    pub fn is_sound(&self) -> bool {
        self.legacy.len() == LEGACY_BYTES
    }

    /// Fills in what ptrace gave for a thread on this processor.
    pub fn lay_out(&self, mut state: Vec<u8>) -> Result<Vec<u8>, Error> {
        let mask = state[MXCSR_MASK].to_vec();
        state[..LEGACY_BYTES].copy_from_slice(&self.legacy);
        state[MXCSR_MASK].copy_from_slice(&mask);
        let mut in_use = 0b11u64;
        for (number, bytes) in &self.components {
            match PLACES.get(*number as usize).and_then(|place| state.get_mut(place.clone())) {
                Some(place) if place.len() == bytes.len() => {
                    place.copy_from_slice(bytes);
                    in_use |= 1 << number;
                }
                _ if *number == KEYS || bytes.iter().all(|&byte| byte == 0) => {}
                _ => return unsupported("it uses vector registers that this processor lacks"),
            }
        }
        state[IN_USE].copy_from_slice(&in_use.to_ne_bytes());
        Ok(state)
    }
}
