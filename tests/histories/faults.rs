//! Draws the kills that a program suffers, and how often it is saved.

use rand::Rng;
use rand::seq::IndexedRandom;
use rand_pcg::Pcg64;

use crate::program::Program;

pub struct Faults {
    /// For `cmde run`.
    pub options: String,
    pub kill_only_ranks: bool,
}

impl Faults {
    /// The first kill waits for a message that the program is sure to send, so it always strikes.
    pub fn draw(program: &Program, random: &mut Pcg64) -> Self {
        let (mut kills, mut kill_only_ranks) = (Vec::new(), true);
        for number in 0..*[1, 1, 2, 2, 3].choose(random).unwrap() {
            let rank = random.random_range(0..program.ranks);
            let (target, of) = match random.random_range(0..10) {
                0 => ("executor".into(), format!("/of={rank}")),
                1 => ("channel-memory+channel-memory".into(), format!("/of={rank}")),
                2 => (format!("rank={rank}+rank"), String::new()),
                _ => (format!("rank={rank}"), String::new()),
            };
            kill_only_ranks &= of.is_empty();
            let trigger = match if number == 0 { 0 } else { random.random_range(0..6) } {
                0 | 1 => {
                    format!("@message={}", random.random_range(1..=program.messages[rank as usize]))
                }
                2 => "/during=replay".into(),
                _ => format!("@{}ms", random.random_range(20..program.duration_ms + 100)),
            };
            kills.push(format!("kill:{target}{trigger}{of}"));
        }
        let options = format!(
            "--executors {} --checkpoint-every {} --savepoint-every {} --chaos-seed {} --chaos {}",
            [1, 1, 2].choose(random).unwrap(),
            ["1h", "1h", "70ms", "150ms", "250ms"].choose(random).unwrap(),
            ["1h", "1h", "100ms", "250ms"].choose(random).unwrap(),
            random.random::<u16>(),
            kills.join(","),
        );
        Self { options, kill_only_ranks }
    }
}
