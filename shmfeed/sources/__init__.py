"""What is read: one file for each format or kind of user code, behind `Array` and `Rows`."""
