"""`fundus cache`: describe or clear the pixel cache."""

from fundus.config.base import CacheConfig
from fundus.core.console import print_message
from fundus.imaging.cache import PixelCache


def cache(config: CacheConfig) -> None:
    pixel_cache = PixelCache()
    print_message(pixel_cache.describe_usage())
    if config.clear:
        pixel_cache.delete_contents()
        print_message("The cache is now empty.")
    else:
        print_message("`fundus cache clear=true` empties it; FUNDUS_CACHE sets its directory.")
