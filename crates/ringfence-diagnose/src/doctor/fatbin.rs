//! The GPU code in a `.nv_fatbin` section: containers, each with one kernel file for several GPUs.
//!
//! NVIDIA does not document the layout. Only headers are read, so a library of any size is quick.

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::str::FromStr;

const MAGIC: u64 = 0xBA55_ED50;
const CONTAINER_HEADER: usize = 16;
const SHORTEST_ENTRY_HEADER: u64 = 32;
const ENTRY_HEADER: usize = 48;
const ALIGNMENT: u64 = 8;
const MOST_PADDING: u64 = 1 << 16;
const PTX: u64 = 1;
const CUBIN: u64 = 2;
/// Marks code such as `sm_90a`, which runs on that architecture alone.
const EXACT_FLAG: u64 = 1 << 20;
/// Marks code such as `sm_100f`, which runs within one major version.
const FAMILY_FLAG: u64 = 1 << 21;

/// A compute capability, as 120 for 12.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Architecture(pub u32);

impl FromStr for Architecture {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_lowercase();
        let digits =
            lower.trim_start_matches("sm").trim_start_matches('_').trim_end_matches(['a', 'f']);
        let number =
            digits.replacen('.', "", 1).parse().ok().filter(|number| (20..1000).contains(number));
        number.map(Self).ok_or_else(|| "expected an architecture such as sm_90 or sm_120".into())
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}", self.0)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Image {
    pub is_ptx: bool,
    architecture: Architecture,
    flags: u64,
}

impl Image {
    pub fn runs_on(&self, gpu: Architecture) -> bool {
        let built = self.architecture;
        match self.flags {
            EXACT_FLAG => built == gpu,
            0 if self.is_ptx => built <= gpu,
            _ => built <= gpu && built.0 / 10 == gpu.0 / 10,
        }
    }

    pub fn is_specialised(&self) -> bool {
        self.flags != 0
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.flags {
            EXACT_FLAG => "a",
            FAMILY_FLAG => "f",
            _ => "",
        };
        write!(f, "{}{suffix}{}", self.architecture, if self.is_ptx { " (PTX)" } else { "" })
    }
}

/// The images of each container in the bytes `section` of `file`.
pub fn containers(file: &File, section: Range<u64>) -> io::Result<Vec<Vec<Image>>> {
    let damaged = |at: u64| {
        io::Error::other(format!("its GPU code is damaged or in an unknown form at byte {at}"))
    };
    let mut containers = Vec::new();
    let (mut at, mut padding) = (section.start, 0);
    while section.end.saturating_sub(at) >= CONTAINER_HEADER as u64 {
        let mut header = [0; CONTAINER_HEADER];
        file.read_exact_at(&mut header, at)?;
        // The linker pads between containers with zeros.
        if header[0] == 0 && padding < MOST_PADDING {
            let zeros = header.iter().take_while(|byte| **byte == 0).count() as u64;
            (at, padding) = (at + zeros.min(ALIGNMENT), padding + zeros.min(ALIGNMENT));
            continue;
        }
        let body = at + number(&header[6..8]);
        let end = body.saturating_add(number(&header[8..16]));
        if number(&header[..4]) != MAGIC || body < at + CONTAINER_HEADER as u64 || end > section.end
        {
            return Err(damaged(at));
        }
        containers.push(images(file, body..end)?.ok_or_else(|| damaged(body))?);
        (at, padding) = (end, 0);
    }
    Ok(containers)
}

fn images(file: &File, body: Range<u64>) -> io::Result<Option<Vec<Image>>> {
    let (mut images, mut at) = (Vec::new(), body.start);
    while at < body.end {
        let mut header = [0; ENTRY_HEADER];
        file.read_exact_at(&mut header[..(body.end - at).min(ENTRY_HEADER as u64) as usize], at)?;
        let (kind, header_bytes) = (number(&header[..2]), number(&header[4..8]));
        at = (at + header_bytes).saturating_add(number(&header[8..16]));
        if header_bytes < SHORTEST_ENTRY_HEADER || at > body.end {
            return Ok(None);
        }
        let flags = if header_bytes < ENTRY_HEADER as u64 { 0 } else { number(&header[40..]) };
        if [PTX, CUBIN].contains(&kind) {
            let architecture = Architecture(number(&header[28..32]) as u32);
            images.push(Image {
                is_ptx: kind == PTX,
                architecture,
                flags: flags & (EXACT_FLAG | FAMILY_FLAG),
            });
        }
    }
    Ok(Some(images))
}

fn number(little_endian: &[u8]) -> u64 {
    little_endian.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}
