//! Measuring in alternation, so that a machine's moods fall on all alike, and printing the figures.

use std::fmt;

/// One for each round.
#[derive(Clone, Default)]
pub struct Figures(pub Vec<f64>);

/// Each round measures every entrant once, and begins with another.
pub fn alternate<T, const N: usize>(
    rounds: usize,
    entrants: [T; N],
    mut measure: impl FnMut(&T) -> f64,
) -> [Figures; N] {
    let mut figures = [(); N].map(|()| Figures::default());
    for turn in 0..rounds * N {
        let place = (turn + turn / N) % N;
        figures[place].0.push(measure(&entrants[place]));
    }
    figures
}

impl Figures {
    fn sorted(&self) -> Vec<f64> {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
    }

    pub fn median(&self) -> f64 {
        self.sorted()[self.0.len() / 2]
    }

    /// The median of the rounds' ratios, with the lowest and highest.
    pub fn over(&self, other: &Self) -> String {
        let ratios = Self(self.0.iter().zip(&other.0).map(|(own, other)| own / other).collect());
        let sorted = ratios.sorted();
        format!("{ratios} ({} to {})", Short(sorted[0]), Short(sorted[sorted.len() - 1]))
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Short(self.median()).fmt(formatter)
    }
}

/// With no more digits than a measurement has.
pub struct Short(pub f64);

impl fmt::Display for Short {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places = [100.0, 10.0, 0.1].iter().filter(|&&limit| self.0.abs() < limit).count();
        write!(formatter, "{:.places$}", self.0)
    }
}

pub fn heading(columns: &str) {
    println!("| {columns} |\n{}|", "|---".repeat(columns.split('|').count()));
}

pub fn targets_heading() {
    heading("Work | cmde | `--recovery rank` | MPICH | cmde over MPICH | `rank` over MPICH");
}

/// The figures are those of [`crate::launch::TARGETS`].
pub fn targets_row(work: &str, [cmde, alone, mpich]: &[Figures; 3]) {
    let ratios = format!("{} | {}", cmde.over(mpich), alone.over(mpich));
    println!("| {work} | {cmde} | {alone} | {mpich} | {ratios} |");
}

pub fn channel_row(work: &str, by_channel: &Figures, mpich: &Figures) {
    println!("| {work} | | {by_channel} | {mpich} | | {} |", by_channel.over(mpich));
}

pub fn peers_heading() {
    heading("Work | cmde | MPICH | Open MPI | Over MPICH | Over Open MPI");
}

pub fn peers_row(work: &str, cmde: &Figures, mpich: &Figures, open_mpi: Option<&Figures>) {
    let (theirs, ratio) =
        open_mpi.map(|open| (open.to_string(), cmde.over(open))).unwrap_or_default();
    println!("| {work} | {cmde} | {mpich} | {theirs} | {} | {ratio} |", cmde.over(mpich));
}
