//! An image that is held in memory, for trying out what a host can do.

use std::os::fd::OwnedFd;

use bytes::Bytes;

use crate::{
    Description, Error, Given, History, Layer, ProcessTree, Restoring, Setting, UsedFile, Witness,
};

pub struct Whole {
    pub description: Description,
    pub layers: Vec<(Layer, Bytes)>,
}

impl Witness for Vec<(Layer, Bytes)> {
    fn at_pause(&mut self, _: Vec<UsedFile>) -> Result<(), Error> {
        Ok(())
    }

    fn at_thaw(&mut self, _: Vec<OwnedFd>) {}

    fn take(&mut self, layer: Layer, chunk: Option<Bytes>) -> Result<(), Error> {
        self.push((layer, chunk.expect("there is no earlier image")));
        Ok(())
    }
}

impl Whole {
    pub fn of(tree: &mut ProcessTree) -> Result<Self, Error> {
        let mut layers = Vec::new();
        Ok(Self { description: tree.capture(&mut History::default(), &mut layers)?, layers })
    }

    pub fn restore(&self, given: &Given, setting: Setting) -> Result<ProcessTree, Error> {
        let mut restoring = Restoring::begin(&self.description, given, setting)?;
        self.layers.iter().try_for_each(|(layer, chunk)| restoring.fill(layer, chunk))?;
        restoring.finish()
    }
}
