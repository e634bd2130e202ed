//! A rank that never spins. Spinning only repeats the look that comes before a sleep.

#[derive(Clone, Copy)]
pub enum Spin {
    Never,
    Long {},
}

impl Spin {
    pub fn to_word(self) -> u32 {
        0
    }

    pub fn from_word(_: u32) -> Self {
        Spin::Never
    }

    pub fn until(self, _: u32, _: bool, _: impl FnMut() -> bool) -> bool {
        false
    }

    pub fn home(self) -> Option<u32> {
        None
    }
}

pub struct Binding(Box<u32>);

impl Binding {
    pub fn to(_: u32) -> Option<Self> {
        None
    }
}

pub fn give_way_sooner() {}

pub fn cycles() -> u64 {
    0
}
