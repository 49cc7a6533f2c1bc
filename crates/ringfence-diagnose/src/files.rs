use std::io::{self, Read};

/// All of a recording or a dump. One whose compression was cut off yields what it holds.
pub fn read_whole(stream: impl Read, most_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match stream.take(most_bytes + 1).read_to_end(&mut bytes) {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        _ if bytes.len() as u64 > most_bytes => {
            Err(io::Error::other(format!("it is past the limit of {} MiB", most_bytes >> 20)))
        }
        _ => Ok(bytes),
    }
}
