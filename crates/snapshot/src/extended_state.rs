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
/// AMX's tiles, which a process may use only once it has asked to. With no bytes, the component stands for that permission.
pub const TILES: u32 = 18;
/// Requests of `arch_prctl`.
pub const GET_PERMISSIONS: u64 = 0x1022;
pub const ASK_PERMISSION: u64 = 0x1023;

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
    /// From what ptrace gives. Without XSAVE, that has no header and no components.
    pub fn parse(state: &[u8]) -> Self {
        let in_use: u64 = state.get(IN_USE).map_or(0, bytemuck::pod_read_unaligned);
        let numbers = (2..32).filter(|number| in_use >> number & 1 == 1);
        let part =
            |number: u32| Some((number, state.get(PLACES[number as usize].clone())?.to_vec()));
        let components = numbers.filter_map(part).collect();
        Self { legacy: state[..LEGACY_BYTES].into(), components }
    }

    pub fn may_use_tiles(&self) -> bool {
        self.components.iter().any(|(number, _)| *number == TILES)
    }

    /// Linux gives a restored thread no room for tiles before it has used one itself.
    pub fn has_data_in_tiles(&self) -> bool {
        let is_blank = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
        self.components.iter().any(|(number, bytes)| *number == TILES && !is_blank(bytes))
    }

    pub fn is_sound(&self) -> bool {
        self.legacy.len() == LEGACY_BYTES
    }

    /// Fills in what ptrace gave for a thread on this processor.
    pub fn lay_out(&self, mut state: Vec<u8>) -> Result<Vec<u8>, Error> {
        let mask = state[MXCSR_MASK].to_vec();
        state[..LEGACY_BYTES].copy_from_slice(&self.legacy);
        state[MXCSR_MASK].copy_from_slice(&mask);
        let (mut in_use, has_xsave) = (0b11u64, state.len() >= IN_USE.end);
        for (number, bytes) in &self.components {
            match PLACES.get(*number as usize).and_then(|place| state.get_mut(place.clone())) {
                _ if *number == TILES && !self.has_data_in_tiles() => {}
                Some(place) if has_xsave && place.len() == bytes.len() => {
                    place.copy_from_slice(bytes);
                    in_use |= 1 << number;
                }
                _ if *number == KEYS || bytes.iter().all(|&byte| byte == 0) => {}
                _ => return unsupported("it uses vector registers that this processor lacks"),
            }
        }
        has_xsave.then(|| state[IN_USE].copy_from_slice(&in_use.to_ne_bytes()));
        Ok(state)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_processor_without_xsave_takes_all_but_wider_registers() {
        let mut state = ExtendedState::parse(&[7; 512]);
        assert_eq!(state.components, []);
        state.components = vec![(2, vec![0; 256]), (KEYS, vec![1; 8]), (TILES, Vec::new())];
        let laid_out = state.lay_out(vec![7; 512]).unwrap();
        assert!(laid_out == [7; 512] && state.may_use_tiles() && !state.has_data_in_tiles());
        state.components[0].1[0] = 1;
        assert!(state.lay_out(laid_out).is_err());
    }
}
