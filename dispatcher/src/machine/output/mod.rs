//! What jobs print, and who gets it. It is read from the terminal's channel and stored, and goes from
//! the store to followers and to the files of `-o` and `-e`.

mod followers;
mod stage_out;
mod stored;
mod terminal;
mod transcripts;

pub use self::followers::{Followers, update};
pub use self::stage_out::StageOuts;
pub use self::stored::Printed;
pub use self::terminal::Terminal;
pub use self::transcripts::Transcripts;
