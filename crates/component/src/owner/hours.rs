//! Times of the week, such as `Mon-Fri 18:00-08:00` or `Sat,Sun`.

const DAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const DAY_MINUTES: u32 = 24 * 60;

#[derive(Clone, Debug)]
pub struct Hours {
    /// From Monday. Hours that pass midnight belong to the day on which they begin.
    days: [bool; 7],
    from_minute: u32,
    minutes: u32,
}

fn day(text: &str) -> Option<usize> {
    DAYS.iter().position(|name| text.len() >= 2 && name.starts_with(text))
}

fn days(text: &str) -> Option<[bool; 7]> {
    let mut days = [false; 7];
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (day(first)?, day(last)?);
        (0..=(last + 7 - first) % 7).for_each(|step| days[(first + step) % 7] = true);
    }
    Some(days)
}

fn minute(text: &str) -> Option<u32> {
    let (hour, minute) = text.split_once([':', '.']).unwrap_or((text, "0"));
    let (hour, minute): (u8, u8) = (hour.parse().ok()?, minute.parse().ok()?);
    Some(60 * u32::from(hour) + u32::from(minute)).filter(|&all| minute < 60 && all <= DAY_MINUTES)
}

impl std::str::FromStr for Hours {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_lowercase().replace('–', "-").replace(' ', "");
        let (names, clock) =
            text.split_at(text.find(|letter: char| letter.is_ascii_digit()).unwrap_or(text.len()));
        let read = || {
            let (from, to) = if clock.is_empty() { ("0", "24") } else { clock.split_once('-')? };
            let (from_minute, to_minute) = (minute(from)? % DAY_MINUTES, minute(to)?);
            let minutes =
                to_minute + if to_minute < from_minute { DAY_MINUTES } else { 0 } - from_minute;
            let days = if names.is_empty() { [true; 7] } else { days(names)? };
            (minutes > 0 && !text.is_empty()).then_some(Self { days, from_minute, minutes })
        };
        read().ok_or("write it as in 18:00-08:00, 'Mon-Fri 18:00-08:00' or Sat,Sun")
    }
}

impl Hours {
    pub fn contain(&self, time: jiff::civil::DateTime) -> bool {
        let today = time.weekday().to_monday_zero_offset() as usize;
        let minute = 60 * time.hour() as u32 + time.minute() as u32;
        let span = self.from_minute..self.from_minute + self.minutes;
        (self.days[today] && span.contains(&minute))
            || (self.days[(today + 6) % 7] && span.contains(&(minute + DAY_MINUTES)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_night_belongs_to_its_evening() {
        // The fifth is a Friday.
        let at = |day, hour, minute| jiff::civil::datetime(2024, 1, day, hour, minute, 0, 0);
        let times =
            [at(5, 17, 59), at(5, 18, 0), at(6, 7, 59), at(6, 8, 0), at(6, 20, 0), at(8, 3, 0)];
        for (text, wanted) in [
            ("Mon-Fri 18:00-08:00", [0, 1, 1, 0, 0, 0]),
            ("18 – 8", [0, 1, 1, 0, 1, 1]),
            ("sat, Sunday", [0, 0, 1, 1, 1, 0]),
            ("Sun-Mon", [0, 0, 0, 0, 0, 1]),
        ] {
            let hours: Hours = text.parse().unwrap();
            assert_eq!(times.map(|time| u8::from(hours.contain(time))), wanted, "{text}");
        }
        for text in ["", "6pm-8am", "18:60-8", "25-3", "8-8", "S", "Mon 9"] {
            assert!(text.parse::<Hours>().is_err(), "{text}");
        }
    }
}
