//! Frames on a byte stream.

use std::io::{self, ErrorKind};
use std::time::Duration;

use bytes::{Buf, Bytes};
use cmde_protocol::Frame;
use cmde_protocol::access::{Admission, Peer};
use cmde_protocol::codec::{self, Header};
use cmde_protocol::limits::KIB;
use cmde_protocol::pool::Buffer;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::Error;
use crate::gate::Permit;
use crate::lender::Lender;
use crate::throttle::Throttle;
use crate::unix::Socket;

/// Small frames are read in one system call. Large payloads go around the buffer.
const READ_BYTES: usize = 16 * KIB;
/// Frames are gathered up to this size, and a payload as large is written from where it lies.
const GATHERED_BYTES: usize = 64 * KIB;
const GUEST_FRAME_BYTES: usize = 4 * KIB;
/// Lets a last frame arrive, which the link's end would overtake.
const LINGER: Duration = Duration::from_millis(250);

pub struct Link {
    pub reader: Reader,
    pub writer: Writer,
    pub peer: Peer,
}

pub struct Reader {
    stream: BufReader<Box<dyn AsyncRead + Send + Unpin>>,
    is_from_guest: bool,
    pub(crate) permits: Vec<Permit>,
    pub(crate) throttle: Option<Throttle>,
}

pub struct Writer {
    sink: Sink,
    gathered: Vec<u8>,
    /// Whether large payloads may be [lent](Lender). Only a link that is not closed in the ordinary
    /// course, with frames still unread, may do that.
    pub(crate) lends: bool,
    pub(crate) throttle: Option<Throttle>,
}

enum Sink {
    Unix(Socket, Option<Lender>),
    Other(Box<dyn AsyncWrite + Send + Unpin>),
}

impl Sink {
    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Unix(socket, _) => socket.write_all(bytes).await,
            Self::Other(stream) => {
                stream.write_all(bytes).await?;
                stream.flush().await
            }
        }
    }
}

impl Link {
    pub(crate) fn new(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
        peer: Peer,
    ) -> Self {
        Self::of(Box::new(reader), Sink::Other(Box::new(writer)), peer)
    }

    pub(crate) fn on_unix(socket: Socket) -> Self {
        Self::of(Box::new(socket.clone()), Sink::Unix(socket, None), Peer::Local)
    }

    fn of(reader: Box<dyn AsyncRead + Send + Unpin>, sink: Sink, peer: Peer) -> Self {
        let (stream, is_from_guest) =
            (BufReader::with_capacity(READ_BYTES, reader), peer == Peer::Guest);
        Self {
            reader: Reader { stream, is_from_guest, permits: Vec::new(), throttle: None },
            writer: Writer { sink, gathered: Vec::new(), lends: false, throttle: None },
            peer,
        }
    }

    /// Sends a frame and waits for the next one back.
    pub async fn call(&mut self, request: impl Into<Frame>) -> Result<Frame, Error> {
        self.writer.send(request).await?;
        self.reader.receive().await
    }
}

impl Reader {
    /// Not cancel-safe: a link whose `receive` was dropped half-way must be dropped too.
    pub async fn receive(&mut self) -> Result<Frame, Error> {
        let mut header = [0; codec::HEADER_BYTES];
        self.fill(&mut header).await?;
        let header = Header::of_frame(&header)?;
        let bytes = header.body_bytes() + header.payload_bytes();
        if self.is_from_guest && bytes > GUEST_FRAME_BYTES {
            return Err(codec::Error::Oversized(bytes, GUEST_FRAME_BYTES).into());
        } else if !self.permits.iter().all(Permit::is_valid) {
            return Err(Error::Stranger);
        }
        let mut body = vec![0; header.body_bytes()];
        self.fill(&mut body).await?;
        let mut payload = Buffer::new(header.payload_bytes());
        match self.throttle.clone() {
            None => self.fill(payload.as_mut()).await?,
            // In parts, since a link that stands still for long is taken for dead.
            Some(throttle) => {
                for part in payload.as_mut().chunks_mut(GATHERED_BYTES) {
                    throttle.pass(part.len()).await;
                    self.fill(part).await?;
                }
            }
        }
        Ok(header.open_frame(&body, payload.freeze())?)
    }

    async fn fill(&mut self, buffer: &mut [u8]) -> Result<(), Error> {
        match self.stream.read_exact(buffer).await {
            Ok(_) => Ok(()),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(Error::Closed),
            Err(error) => Err(error.into()),
        }
    }
}

impl Writer {
    /// Writes a frame, which may stay in the buffer until the next flush.
    pub async fn queue(&mut self, frame: impl Into<Frame>) -> Result<(), Error> {
        let frame = frame.into();
        if let Some(throttle) = &self.throttle {
            throttle.pass(frame.payload.len()).await;
        }
        let sealed = codec::seal_frame(&frame)?;
        if sealed.len() >= GATHERED_BYTES {
            self.gathered.extend_from_slice(&sealed[..codec::HEADER_BYTES]);
            self.write_large(Bytes::from(sealed).slice(codec::HEADER_BYTES..)).await?;
        } else {
            self.gathered.extend_from_slice(&sealed);
        }
        if frame.payload.len() >= GATHERED_BYTES {
            return self.write_large(frame.payload).await;
        }
        self.gathered.extend_from_slice(&frame.payload);
        if self.gathered.len() >= GATHERED_BYTES { self.flush().await } else { Ok(()) }
    }

    async fn write_large(&mut self, payload: Bytes) -> Result<(), Error> {
        if let Sink::Other(stream) = &mut self.sink {
            // A header that went alone would wake the peer for nothing.
            stream.write_all_buf(&mut Buf::chain(&self.gathered[..], payload)).await?;
            self.gathered.clear();
            return Ok(stream.flush().await?);
        }
        self.flush().await?;
        if let (Sink::Unix(socket, lender), true) = (&mut self.sink, self.lends) {
            *lender = lender.take().or_else(|| Lender::new(socket).ok());
            match lender {
                Some(lender) => return Ok(lender.write(socket, payload).await?),
                None => self.lends = false,
            }
        }
        Ok(self.sink.write(&payload).await?)
    }

    pub async fn flush(&mut self) -> Result<(), Error> {
        self.sink.write(&self.gathered).await?;
        self.gathered.clear();
        self.gathered.shrink_to(2 * GATHERED_BYTES);
        Ok(())
    }

    /// Tells the peer why the link is about to end.
    pub(crate) async fn refuse(&mut self, cause: String) {
        let _ = tokio::time::timeout(LINGER, self.send(Admission::Refused(cause))).await;
        tokio::time::sleep(LINGER).await;
    }

    pub async fn send(&mut self, frame: impl Into<Frame>) -> Result<(), Error> {
        self.queue(frame).await?;
        self.flush().await
    }
}
