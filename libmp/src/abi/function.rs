//! A function of the program's, and calling it.

use crate::mpi::Result;

/// A function of the program's, or null. Only a C caller can make one, and so vouches for its type.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Function(pub(super) usize);

impl Function {
    pub fn required(self) -> Result<Self> {
        ensure!(self.0 != 0, Argument, "the function is null");
        Ok(self)
    }

    pub fn is_some(self) -> bool {
        self.0 != 0
    }
}

/// The arguments say what type the function has.
macro_rules! call {
    ($function:expr, $($argument:expr),* $(=> $result:ty)?) => {{
        // SAFETY: the program gave the function for this use, and every pointer outlives the call.
        let function = unsafe {
            std::mem::transmute::<usize, extern "C" fn($(call!(@infer $argument)),*) $(-> $result)?>($function.0)
        };
        function($($argument),*)
    }};
    (@infer $argument:expr) => { _ };
}
pub(super) use call;
