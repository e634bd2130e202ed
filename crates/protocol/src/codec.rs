//! The one encoding of everything that is sent or stored: a fixed header, then checked bytes.

use bytemuck::{Pod, Zeroable};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::{Frame, limits};

pub const HEADER_BYTES: usize = size_of::<Header>();

/// bincode trusts the lengths that it reads, so a forged one must not get to allocate freely.
const DECODED_BYTES: usize = 256 * limits::MIB;

/// A kind of stored or sent data, and the version of it that this build reads and writes.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub name: &'static str,
    pub magic: [u8; 4],
    pub version: u32,
}

pub const WIRE: Format = Format { name: "frame", magic: *b"CMDE", version: 2 };

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("this is not a cmde {0}")]
    Magic(&'static str),
    #[error(
        "the {name} has version {found}, and this cmde reads {known}: use one release everywhere"
    )]
    Version { name: &'static str, found: u32, known: u32 },
    #[error("{0} bytes are more than the limit of {1}")]
    Oversized(usize, usize),
    #[error("the data is damaged: its length or checksum is wrong")]
    Damaged,
    #[error("the data is malformed: {0}")]
    Malformed(String),
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    magic: [u8; 4],
    version: u32,
    body_bytes: u32,
    payload_bytes: u32,
    checksum: u64,
}

impl Header {
    fn read(format: Format, bytes: &[u8; HEADER_BYTES]) -> Result<Self, Error> {
        let header: Header = bytemuck::pod_read_unaligned(bytes);
        if header.magic != format.magic {
            return Err(Error::Magic(format.name));
        }
        if header.version != format.version {
            let (found, known) = (header.version, format.version);
            return Err(Error::Version { name: format.name, found, known });
        }
        Ok(header)
    }

    /// Reads a frame's header, refusing sizes past the limits before anything is allocated.
    pub fn of_frame(bytes: &[u8; HEADER_BYTES]) -> Result<Self, Error> {
        let header = Self::read(WIRE, bytes)?;
        check_frame_size(header.body_bytes(), header.payload_bytes())?;
        Ok(header)
    }

    pub fn body_bytes(&self) -> usize {
        self.body_bytes as usize
    }

    pub fn payload_bytes(&self) -> usize {
        self.payload_bytes as usize
    }

    fn open<T: DeserializeOwned>(&self, body: &[u8], payload: &[u8]) -> Result<T, Error> {
        let whole = body.len() == self.body_bytes() && payload.len() == self.payload_bytes();
        if !whole || checksum(body, payload) != self.checksum {
            return Err(Error::Damaged);
        }
        decode(body)
    }

    pub fn open_frame(&self, body: &[u8], payload: Bytes) -> Result<Frame, Error> {
        Ok(Frame { message: self.open(body, &payload)?, payload })
    }
}

fn check_frame_size(body_bytes: usize, payload_bytes: usize) -> Result<(), Error> {
    for (size, limit) in [(body_bytes, limits::BODY_BYTES), (payload_bytes, limits::PAYLOAD_BYTES)]
    {
        if size > limit {
            return Err(Error::Oversized(size, limit));
        }
    }
    Ok(())
}

/// This XXH3 uses the widest vectors that the processor has. Ranks keep to the one that does not,
/// since their images move between processors.
fn checksum(body: &[u8], payload: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot(body), payload)
}

/// The header and encoded `value`. `payload` is covered by the checksum and must follow them.
pub fn seal(format: Format, value: &impl Serialize, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    bytes.resize(HEADER_BYTES, 0);
    encode_into(value, &mut bytes);
    let body = &bytes[HEADER_BYTES..];
    let header = Header {
        magic: format.magic,
        version: format.version,
        body_bytes: body.len() as u32,
        payload_bytes: payload.len() as u32,
        checksum: checksum(body, payload),
    };
    bytes[..HEADER_BYTES].copy_from_slice(bytemuck::bytes_of(&header));
    bytes
}

/// All of a frame but its payload.
pub fn seal_frame(frame: &Frame) -> Result<Vec<u8>, Error> {
    let bytes = seal(WIRE, &frame.message, &frame.payload);
    check_frame_size(bytes.len() - HEADER_BYTES, frame.payload.len())?;
    Ok(bytes)
}

/// Checks and decodes what [`seal`] made, and returns the payload that followed it.
pub fn unseal<T: DeserializeOwned>(format: Format, bytes: &[u8]) -> Result<(T, &[u8]), Error> {
    let (header, rest) = bytes.split_first_chunk().ok_or(Error::Damaged)?;
    let header = Header::read(format, header)?;
    let (body, payload) = rest.split_at_checked(header.body_bytes()).ok_or(Error::Damaged)?;
    Ok((header.open(body, payload)?, payload))
}

/// Appends `value` bare, for use inside something that has its own header and checksum.
pub fn try_encode_into(value: &impl Serialize, bytes: &mut Vec<u8>) -> Result<(), Error> {
    bincode::serde::encode_into_std_write(value, bytes, bincode::config::standard())
        .map(drop)
        .map_err(|error| Error::Malformed(error.to_string()))
}

/// [`try_encode_into`] for cmde's own types, which always encode.
pub fn encode_into(value: &impl Serialize, bytes: &mut Vec<u8>) {
    try_encode_into(value, bytes).expect("cmde's types encode into memory");
}

/// As [`encode`], at the start of `room`, which grows until it is large enough.
#[inline(always)]
pub fn encode_in<'a>(value: &impl Serialize, room: &'a mut Vec<u8>) -> &'a [u8] {
    match bincode::serde::encode_into_slice(value, room, bincode::config::standard()) {
        Ok(len) => &room[..len],
        Err(_) => {
            *room = encode(value);
            room
        }
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_into(value, &mut bytes);
    bytes
}

/// Decodes one value from the front of `bytes`, and moves past it.
pub fn decode_next<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T, Error> {
    let config = bincode::config::standard().with_limit::<DECODED_BYTES>();
    let (value, used) = bincode::serde::borrow_decode_from_slice(bytes, config)
        .map_err(|error| Error::Malformed(error.to_string()))?;
    *bytes = &bytes[used..];
    Ok(value)
}

pub fn decode<'a, T: Deserialize<'a>>(mut bytes: &'a [u8]) -> Result<T, Error> {
    let value = decode_next(&mut bytes)?;
    match bytes.len() {
        0 => Ok(value),
        left => Err(Error::Malformed(format!("{left} bytes are left over"))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn sealed(text: &str, payload: &[u8]) -> Vec<u8> {
        [&seal(WIRE, &text, payload), payload].concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_is_sealed_opens(text: String, payload: Vec<u8>) {
            let bytes = sealed(&text, &payload);
            prop_assert_eq!(unseal(WIRE, &bytes), Ok((text, &payload[..])));
        }

        #[test]
        fn any_flipped_bit_or_cut_is_refused(text: String, payload: Vec<u8>, at: usize, bit in 0..8u8) {
            let mut bytes = sealed(&text, &payload);
            let at = at % bytes.len();
            prop_assert!(unseal::<String>(WIRE, &bytes[..at]).is_err());
            bytes[at] ^= 1u8 << bit;
            prop_assert!(unseal::<String>(WIRE, &bytes).is_err());
        }
    }

    #[test]
    fn a_newer_version_is_named() {
        let bytes = seal(Format { version: 9, ..WIRE }, &(), &[]);
        let error = unseal::<()>(WIRE, &bytes).unwrap_err();
        assert_eq!(error, Error::Version { name: "frame", found: 9, known: WIRE.version });
    }

    #[test]
    fn a_forged_length_allocates_nothing() {
        let mut forged = Vec::new();
        encode_into(&(1u64 << 60), &mut forged);
        assert!(matches!(decode::<String>(&forged), Err(Error::Malformed(_))));
    }
}
