//! The route of the report.

use actix_web::{
    Error, HttpRequest, HttpResponse,
    http::StatusCode,
    web::{Bytes, Query},
};
use jiff::Timestamp;
use tokio::sync::OwnedSemaphorePermit;

use crate::{
    api::report::{Report, ReportFormat, ReportQuery},
    http::{
        auth::{CallerScope, Viewer},
        error::{ErrorBody, json_error},
        limits::ActiveRequest,
    },
    store::report::{ReportCursor, ReportEncoder},
};

/// Streams each attempt of a period with what allowed it, and the steering, edits and refused commands.
#[utoipa::path(
    get, path = "/report",
    params(ReportQuery),
    responses((status = OK, body = Report), (status = "default", body = ErrorBody))
)]
pub async fn report(
    request: HttpRequest,
    Query(query): Query<ReportQuery>,
    viewer: Viewer,
) -> Result<HttpResponse, Error> {
    let now = Timestamp::now();
    if query.since >= query.until.unwrap_or(now) {
        return Err(json_error(StatusCode::BAD_REQUEST, "`since` has to be before `until`, which defaults to now"));
    }
    let Ok(permit) = viewer.report_permits.clone().try_acquire_owned() else {
        return Err(json_error(StatusCode::TOO_MANY_REQUESTS, "the daemon is busy with other reports; try again"));
    };
    let content_type = match query.format {
        ReportFormat::Json => "application/json",
        ReportFormat::Csv => "text/csv; charset=utf-8",
    };
    let body = ReportBody {
        scope: viewer.scope().await?,
        viewer,
        encoder: Some(ReportEncoder::new(query.format)),
        cursor: ReportCursor::new(query, now),
        active_request: ActiveRequest::begin(&request),
        _permit: permit,
    };
    let chunks = futures::stream::try_unfold(body, async |mut body| {
        Ok::<_, Error>(body.next_chunk().await?.map(|chunk| (chunk, body)))
    });
    Ok(HttpResponse::Ok().content_type(content_type).streaming(chunks))
}

/// A report that is read from the store as fast as the client takes it.
struct ReportBody {
    viewer: Viewer,
    scope: CallerScope,
    cursor: ReportCursor,
    /// `None` once the end has been written.
    encoder: Option<ReportEncoder>,
    active_request: Option<ActiveRequest>,
    _permit: OwnedSemaphorePermit,
}

impl ReportBody {
    async fn next_chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let Self { viewer, scope, cursor, .. } = self;
        while let Some(encoder) = &mut self.encoder {
            if let Some(active_request) = &self.active_request {
                active_request.record_activity();
            }
            let batch = viewer.with_store(async |store| cursor.next(store, &|entry| scope.sees(entry)).await).await?;
            let bytes = encoder.encode(batch.as_ref())?;
            if batch.is_none() {
                self.encoder = None;
            }
            if !bytes.is_empty() {
                return Ok(Some(bytes.into()));
            }
        }
        Ok(None)
    }
}
