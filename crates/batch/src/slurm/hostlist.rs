//! Slurm's lists of hosts, such as `node[01-03,7],login`.

use cmde_protocol::limits::RANKS;

pub fn expand(list: &str) -> Result<Vec<String>, String> {
    let (mut names, mut is_in_brackets) = (Vec::new(), false);
    let ends_a_name = |letter: char| {
        is_in_brackets = (is_in_brackets || letter == '[') && letter != ']';
        !is_in_brackets && (letter == ',' || letter.is_whitespace())
    };
    for pattern in list.split(ends_a_name).filter(|pattern| !pattern.is_empty()) {
        add("", pattern, &mut names).ok_or(format!(
            "`{pattern:.80}` is not a list of up to {RANKS} hosts, such as node[1-3,7]"
        ))?;
    }
    Ok(names)
}

fn add(start: &str, pattern: &str, names: &mut Vec<String>) -> Option<()> {
    let Some((before, rest)) = pattern.split_once('[') else {
        names.push(format!("{start}{pattern}"));
        return (names.len() <= RANKS as usize).then_some(());
    };
    // No host's name is longer, and each bracket takes a level of the stack.
    let (ranges, after) = rest.split_once(']').filter(|_| start.len() < 256)?;
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let numbers = Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
            .filter(|numbers| !numbers.is_empty())?;
        for number in numbers {
            add(
                &format!("{start}{before}{number:0width$}", width = first.len().min(16)),
                after,
                names,
            )?;
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_width_and_have_a_limit() {
        assert_eq!(
            expand("n[09-10,3],r[1-2]c[1] x").unwrap(),
            ["n09", "n10", "n3", "r1c1", "r2c1", "x"]
        );
        assert!(
            ["n[2-1]", "n[1", "n[a]", "n[0-4000000000]"].iter().all(|list| expand(list).is_err())
        );
    }
}
