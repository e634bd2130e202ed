//! Frames on a byte stream.

use std::io::ErrorKind;

use cmde_protocol::codec::{self, Header};
use cmde_protocol::limits::KIB;
use cmde_protocol::pool::Buffer;
use cmde_protocol::{Frame, Role};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};

use crate::Error;

/// Gathers small frames into one system call. Large payloads go around it.
const BUFFER_BYTES: usize = 16 * KIB;

pub struct Link {
    pub reader: Reader,
    pub writer: Writer,
    /// The role in the peer's certificate. A peer on a Unix socket is this user, and has any role.
    pub role: Option<Role>,
}

pub struct Reader(BufReader<Box<dyn AsyncRead + Send + Unpin>>);

pub struct Writer(BufWriter<Box<dyn AsyncWrite + Send + Unpin>>);

impl Link {
    pub(crate) fn new(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
        role: Option<Role>,
    ) -> Self {
        Self {
            reader: Reader(BufReader::with_capacity(BUFFER_BYTES, Box::new(reader))),
            writer: Writer(BufWriter::with_capacity(BUFFER_BYTES, Box::new(writer))),
            role,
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
        let mut body = vec![0; header.body_bytes()];
        self.fill(&mut body).await?;
        let mut payload = Buffer::new(header.payload_bytes());
        self.fill(payload.as_mut()).await?;
        Ok(header.open_frame(&body, payload.freeze())?)
    }

    async fn fill(&mut self, buffer: &mut [u8]) -> Result<(), Error> {
        match self.0.read_exact(buffer).await {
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
        self.0.write_all(&codec::seal_frame(&frame)?).await?;
        Ok(self.0.write_all(&frame.payload).await?)
    }

    pub async fn flush(&mut self) -> Result<(), Error> {
        Ok(self.0.flush().await?)
    }

    pub async fn send(&mut self, frame: impl Into<Frame>) -> Result<(), Error> {
        self.queue(frame).await?;
        self.flush().await
    }
}
