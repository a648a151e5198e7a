from te_norms.cli import main

raise SystemExit(main())
