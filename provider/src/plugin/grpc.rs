//! Unary gRPC on HTTP/2. `tonic` would switch on features of `hyper` that a workspace build then gives the agent too.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use bytes::{BufMut, Bytes};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{HeaderMap, Request, Response};
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;

use crate::provider::Provider;

const LARGEST_REQUEST: usize = 4 << 20;
/// Each message follows a compression flag and its length.
const PREFIX: usize = 5;

const OK: u16 = 0;
const UNIMPLEMENTED: u16 = 12;
const INTERNAL: u16 = 13;

/// A call whose message has yet to be read.
pub struct Call(RecvStream);

impl Call {
    pub async fn read<M: Message + Default>(mut self) -> Result<M> {
        let mut body = Vec::new();
        while let Some(chunk) = self.0.data().await.transpose()? {
            self.0.flow_control().release_capacity(chunk.len())?;
            body.extend_from_slice(&chunk);
            ensure!(body.len() <= LARGEST_REQUEST, "the request is larger than {LARGEST_REQUEST} bytes");
        }
        Ok(M::decode(body.get(PREFIX..).context("the request is empty")?)?)
    }
}

/// Calls in progress end with their connection: nobody would hear their result.
pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    provider: Rc<Provider>,
    shutdown: CancellationToken,
) -> Result<()> {
    let mut connection = h2::server::handshake(stream).await?;
    let mut calls = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = connection.accept() => match accepted.transpose()? {
                Some((request, reply)) => calls.push(answer(request, reply, &provider, &shutdown)),
                None => return Ok(()),
            },
            Some(answered) = calls.next() => if let Err(error) = answered {
                crate::log(format_args!("cannot answer a call: {error:#}"));
            },
        }
    }
}

async fn answer(
    request: Request<RecvStream>,
    mut reply: SendResponse<Bytes>,
    provider: &Provider,
    shutdown: &CancellationToken,
) -> Result<()> {
    let (head, body) = request.into_parts();
    if head.uri.path() == "/plugin.GRPCController/Shutdown" {
        shutdown.cancel();
    }
    let answer = match head.uri.path().strip_prefix("/tfplugin6.Provider/") {
        Some(method) => provider.answer(method, Call(body)).await,
        None => Ok(None),
    };
    let mut stream =
        reply.send_response(Response::builder().header("content-type", "application/grpc").body(())?, false)?;
    let mut trailers = HeaderMap::new();
    let status = match answer {
        Ok(Some(message)) => {
            let mut frame = vec![0];
            frame.put_u32(message.len().try_into()?);
            frame.extend(message);
            stream.send_data(frame.into(), false)?;
            OK
        }
        Ok(None) => UNIMPLEMENTED,
        Err(error) => {
            trailers
                .extend(format!("{error:#}").parse().map(|text| (http::HeaderName::from_static("grpc-message"), text)));
            INTERNAL
        }
    };
    trailers.insert("grpc-status", status.into());
    Ok(stream.send_trailers(trailers)?)
}
