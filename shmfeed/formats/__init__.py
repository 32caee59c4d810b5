"""Array files: one module for each format, chosen by a file's content, and the readers that they share.

A format's module describes a file in the calling process. The readers (`flat`, `chunked`, `library`,
`converted`) are what workers run, and import no format's library until they need it.
"""
