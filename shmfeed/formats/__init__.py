"""One module for each format, which turns a header into a layout, and the layouts that they share.

A format's module describes a file in the calling process. The layouts (`contiguous`, `ragged`, `chunked`, `flat`,
`library`) are what workers read through, and import no format's library until they need it.
"""
