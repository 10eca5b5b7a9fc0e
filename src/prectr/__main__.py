import sys

from prectr.launch.cli import main

sys.exit(main())
