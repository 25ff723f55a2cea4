"""Revisions of the readers. A new one begins whenever some file's pictures or times change."""

FIRST_REVISION = 1
AS_VIEWERS_SHOW = 2  # follows colour profiles, HDR stills, interlacing, crops and pages
CURRENT_REVISION = AS_VIEWERS_SHOW
