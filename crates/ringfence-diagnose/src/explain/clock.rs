//! When a line was written, as far as a log tells.

use super::template::{count_while, leading_number};

const DAY: i64 = 24 * 60 * 60;
/// Most stamps give no year. Months of 31 days keep the order within one.
const YEAR: i64 = 12 * 31 * DAY;
/// Hosts' clocks differ, so stamps closer than this decide nothing.
const SKEW_SECONDS: i64 = 2;

#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub file: u32,
    pub line: u64,
    pub stamps: Stamps,
}

/// A line's first stamp and its second. With two, the first is a collector's, on another clock.
pub type Stamps = [Option<i64>; 2];

impl Moment {
    /// How long after `self` the line `later` was stamped.
    pub fn lead_over(self, later: Self) -> Option<i64> {
        let (start, end) =
            [1, 0].into_iter().find_map(|nth| self.stamps[nth].zip(later.stamps[nth]))?;
        Some((end - start + YEAR / 2).rem_euclid(YEAR) - YEAR / 2)
    }

    /// By the stamps where they tell, or else by the order within one file.
    pub fn precedes(self, other: Self) -> bool {
        match self.lead_over(other) {
            Some(lead) if lead.abs() >= SKEW_SECONDS => lead > 0,
            _ => self.file == other.file && self.line < other.line,
        }
    }
}

/// Reads `2026-11-05 11:58:47`, `11-05T11:58:47` and glog's `E1105 11:58:47`.
pub fn stamps(text: &[u8]) -> Stamps {
    let mut all = memchr::memchr_iter(b':', text).filter_map(|colon| {
        let start = colon.checked_sub(2)?;
        let (hour, rest) = leading_number(&text[start..])?;
        let (minute, rest) = leading_number(rest.strip_prefix(b":")?)?;
        let (second, _) = leading_number(rest.strip_prefix(b":")?)?;
        let [date @ .., b' ' | b'T' | b'_'] = &text[..start] else { return None };
        let tail = &date[date.len().saturating_sub(5)..];
        let (month, day) = match tail {
            [_, _, b'-' | b'/', day @ ..] => (leading_number(tail)?.0, leading_number(day)?.0),
            _ => {
                let digits = &tail[count_while(tail, |byte| !byte.is_ascii_digit())..];
                leading_number(digits).map(|(both, _)| (both / 100, both % 100))?
            }
        };
        let plausible = (1..=12).contains(&month) && day <= 31 && minute < 60 && second < 62;
        plausible.then(|| i64::from(((month * 31 + day) * 24 + hour) * 3600 + minute * 60 + second))
    });
    [all.next(), all.next()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_one_time_reads_the_same() {
        let forms = ["[2026-06-26 06:24:44] a:1:2", "[rank1]:[E626 06:24:44.9", "W0626 06:24:44"];
        let expected = stamps(b"ERROR 06-26 06:24:44 worker.py:38]");
        assert!(expected[0].is_some());
        assert_eq!(forms.map(|form| stamps(form.as_bytes())), [expected; 3]);
        assert_eq!(stamps(b"host:12:34:56 [0] NCCL"), [None; 2]);
    }

    #[test]
    fn new_year_comes_after_december() {
        let at = |line, text: &str| Moment { file: 0, line, stamps: stamps(text.as_bytes()) };
        assert!(at(9, "E1231 23:59:50").precedes(at(1, "E0101 00:00:10")));
    }
}
