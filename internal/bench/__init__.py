"""`make bench`: this SDK, the vendor's and a bare floor, in turn against one local cloud."""
