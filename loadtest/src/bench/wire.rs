//! A client that sends what a driver sends, at a fraction of a driver's CPU, which it shares with the servers.

use anyhow::{Context, Result, ensure};
use bson::{Binary, Document, RawDocument, RawDocumentBuf, Uuid, cstr, rawdoc};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::data::DATABASE;

const OP_MSG: i32 = 2013;
/// The header, the flags, and the kind of the first section.
const HEAD_BYTES: usize = 21;

/// One connection, with a session of its own.
pub struct Connection {
    stream: TcpStream,
    lsid: RawDocumentBuf,
    writes: i64,
    cluster_time: Option<RawDocumentBuf>,
    recovery_token: Option<RawDocumentBuf>,
    buffer: Vec<u8>,
}

impl Connection {
    pub async fn open(address: &str) -> Result<Self> {
        let stream =
            TcpStream::connect(address).await.with_context(|| format!("can't connect to {address}"))?;
        stream.set_nodelay(true)?;
        let lsid = rawdoc! { "id": Binary::from_uuid(Uuid::new()) };
        let mut connection = Connection {
            stream,
            lsid,
            writes: 0,
            cluster_time: None,
            recovery_token: None,
            buffer: Vec::new(),
        };
        connection.exchange(rawdoc! { "hello": 1, "$db": "admin" }, None).await?;
        Ok(connection)
    }

    pub async fn read(&mut self, command: RawDocumentBuf) -> Result<&RawDocument> {
        self.in_session(DATABASE, command, None).await
    }

    /// A retryable majority write. `batch` is the name of its list, and the documents back to back.
    pub async fn write(&mut self, mut command: RawDocumentBuf, batch: (&str, &[u8])) -> Result<&RawDocument> {
        self.writes += 1;
        command.append(cstr!("txnNumber"), self.writes);
        command.append(cstr!("writeConcern"), rawdoc! { "w": "majority" });
        self.in_session(DATABASE, command, Some(batch)).await
    }

    /// A statement of a transaction, with a `batch` as in [`Connection::write`].
    pub async fn transact(
        &mut self,
        mut command: RawDocumentBuf,
        batch: (&str, &[u8]),
        is_first: bool,
    ) -> Result<&RawDocument> {
        if is_first {
            self.writes += 1;
            command.append(cstr!("startTransaction"), true);
        }
        command.append(cstr!("txnNumber"), self.writes);
        command.append(cstr!("autocommit"), false);
        self.in_session(DATABASE, command, Some(batch)).await
    }

    pub async fn commit(&mut self) -> Result<()> {
        let mut command = rawdoc! {
            "commitTransaction": 1, "txnNumber": self.writes, "autocommit": false, "writeConcern": { "w": "majority" },
        };
        if let Some(token) = self.recovery_token.take() {
            command.append(cstr!("recoveryToken"), token);
        }
        self.in_session("admin", command, None).await.map(drop)
    }

    async fn in_session(
        &mut self,
        database: &str,
        mut command: RawDocumentBuf,
        batch: Option<(&str, &[u8])>,
    ) -> Result<&RawDocument> {
        command.append(cstr!("lsid"), &*self.lsid);
        if let Some(time) = &self.cluster_time {
            command.append(cstr!("$clusterTime"), &**time);
        }
        command.append(cstr!("$db"), database);
        self.exchange(command, batch).await
    }

    async fn exchange(
        &mut self,
        command: RawDocumentBuf,
        batch: Option<(&str, &[u8])>,
    ) -> Result<&RawDocument> {
        let frame = &mut self.buffer;
        frame.clear();
        frame.extend([0, 1, 0, OP_MSG, 0].into_iter().flat_map(i32::to_le_bytes).chain([0]));
        frame.extend_from_slice(command.as_bytes());
        if let Some((name, documents)) = batch {
            let size = i32::try_from(name.len() + documents.len() + 5)?.to_le_bytes();
            for part in [&[1], &size[..], name.as_bytes(), &[0], documents] {
                frame.extend_from_slice(part);
            }
        }
        let size = i32::try_from(frame.len())?;
        frame[..4].copy_from_slice(&size.to_le_bytes());
        self.stream.write_all(frame).await?;

        frame.clear();
        while frame.first_chunk().is_none_or(|size| frame.len() < u32::from_le_bytes(*size) as usize) {
            frame.reserve(1024);
            ensure!(self.stream.read_buf(frame).await? > 0, "the server hung up");
        }
        let reply = RawDocument::from_bytes(frame.get(HEAD_BYTES..).unwrap_or_default())?;
        let mut is_clean = false;
        for field in reply {
            let (name, value) = field?;
            match name.as_str() {
                "ok" => is_clean = value.as_f64() == Some(1.0),
                "$clusterTime" => self.cluster_time = value.as_document().map(ToOwned::to_owned),
                "recoveryToken" => self.recovery_token = value.as_document().map(ToOwned::to_owned),
                "writeErrors" | "writeConcernError" => anyhow::bail!("a write failed: {value:?}"),
                _ => {}
            }
        }
        ensure!(is_clean, "a request failed: {}", Document::try_from(reply)?);
        Ok(reply)
    }
}
