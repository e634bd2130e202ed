//! A value that cannot be changed without being stored.

use std::ops::Deref;

pub struct Tracked<T> {
    value: T,
    has_changed: bool,
}

impl<T> Tracked<T> {
    /// For a value that the database has.
    pub fn stored(value: T) -> Self {
        Self { value, has_changed: false }
    }

    /// The change is stored before anything that follows from it is sent.
    pub fn edit(&mut self) -> &mut T {
        self.has_changed = true;
        &mut self.value
    }

    /// For figures that decide nothing. They are stored with the next change that does.
    pub fn edit_figures(&mut self) -> &mut T {
        &mut self.value
    }

    pub fn has_changed(&self) -> bool {
        self.has_changed
    }

    /// Returns whether the caller has to store the value.
    pub fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }
}

impl<T> Deref for Tracked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}
