//! Durations as users write them.

/// Reads `500ms`, `30s` or `2h`.
pub fn milliseconds(text: &str) -> Result<u64, String> {
    let duration = humantime::parse_duration(text)
        .map_err(|_| format!("`{text}` is not a duration such as 500ms, 30s or 2h"))?;
    // Half a million years is as good as never, and leaves room to add the time of day.
    Ok(duration.as_millis().min(1 << 54) as u64)
}
