//! A field as a PNG, from dark for nothing to bright for its most.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use anyhow::{Context, Result};

/// A small field's points become squares, and a large one is sampled.
const LEAST_PIXELS: usize = 500;
const MOST_PIXELS: usize = 2_000;
/// Each is lighter than the last, so that it reads in grey too.
const RAMP: [[f64; 3]; 5] = [
    [10.0, 12.0, 48.0],
    [52.0, 60.0, 150.0],
    [176.0, 66.0, 122.0],
    [245.0, 146.0, 48.0],
    [255.0, 248.0, 190.0],
];

pub struct Picture(File);

fn colour(share: f64) -> [u8; 3] {
    let place = share.clamp(0.0, 1.0) * (RAMP.len() - 1) as f64;
    let below = (place as usize).min(RAMP.len() - 2);
    std::array::from_fn(|part| {
        (RAMP[below][part] + (place - below as f64) * (RAMP[below + 1][part] - RAMP[below][part]))
            as u8
    })
}

impl Picture {
    /// On rank 0, and before the work, so that a bad path costs none.
    pub fn create(path: Option<&Path>, rank: usize) -> Result<Option<Self>> {
        let create = |path: &Path| {
            File::create(path)
                .map(Self)
                .with_context(|| format!("cannot write the picture to {}", path.display()))
        };
        path.filter(|_| rank == 0).map(create).transpose()
    }

    /// `field` is in rows from the top.
    pub fn write(self, field: &[f64], columns: usize, most: f64) -> Result<()> {
        let rows = field.len() / columns;
        let width = (columns * LEAST_PIXELS.div_ceil(columns)).min(MOST_PIXELS);
        let height = width * rows / columns;
        let point = |pixel: usize| {
            field[pixel / width * rows / height * columns + pixel % width * columns / width]
        };
        let pixels =
            Vec::from_iter((0..width * height).flat_map(|pixel| colour(point(pixel) / most)));
        let mut encoder = png::Encoder::new(BufWriter::new(self.0), width as u32, height as u32);
        encoder.set_color(png::ColorType::Rgb);
        let written = encoder
            .write_header()
            .and_then(|mut writer| writer.write_image_data(&pixels).and_then(|()| writer.finish()));
        written.context("cannot write the picture")
    }
}
